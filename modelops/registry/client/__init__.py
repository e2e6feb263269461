"""Talking to an MLflow store: connecting, finding versions, and explaining failures."""
