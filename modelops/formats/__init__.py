"""Reading and writing checkpoint files, without importing torch and without running any code from a file."""
