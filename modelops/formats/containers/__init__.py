"""How a checkpoint is laid out in files: one file, a model folder, an MLflow model or a distributed checkpoint."""
