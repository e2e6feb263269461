"""Feature and pose exports: from their inputs to a folder of files with a manifest."""
