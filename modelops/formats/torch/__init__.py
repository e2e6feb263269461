"""torch's own files: zip and legacy checkpoints, and exported programs."""
