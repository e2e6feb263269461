"""The public operations, such as `transform` and `verify`, each in its own module."""
