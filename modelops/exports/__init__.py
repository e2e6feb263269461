"""Feature and pose exports, which turn their inputs into a folder of files with a manifest."""
