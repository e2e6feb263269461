"""Model folders: Hugging Face's kinds, and MLflow models that hold one of them or one checkpoint."""
