"""Byte sources and sinks: local files, S3 and HTTP."""
