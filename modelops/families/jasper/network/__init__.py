"""Jasper v2 for inference. These files are copied into each version that runs, so they import only each other."""
