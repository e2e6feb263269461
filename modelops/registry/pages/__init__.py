"""All that a reviewer reads in the MLflow UI."""
