"""Finding the stored folders that no version refers to."""
