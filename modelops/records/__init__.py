"""What is stored with a version or an export, and how it is read again."""
