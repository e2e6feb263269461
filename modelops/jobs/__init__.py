"""What the verbs and the hooks share, named for the stages of a job."""
