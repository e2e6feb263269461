"""Rules that run by themselves on an MLflow registry's versions. The public surface is `modelops hooks`."""
