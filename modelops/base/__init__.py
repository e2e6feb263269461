"""What every other package needs: errors, limits, text, refs and progress. Nothing here knows of checkpoints."""
