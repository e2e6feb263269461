"""From a ref to the checkpoint that a job reads."""
