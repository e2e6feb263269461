"""What a job checks, with a file for each thing."""
