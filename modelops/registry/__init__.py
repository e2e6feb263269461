"""Resolving, publishing and review pages. The only importer of MLflow, which it imports on first use."""
