"""Where a store keeps files, and which files a version has."""
