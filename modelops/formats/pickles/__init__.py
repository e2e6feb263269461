"""Reading pickles without running them, and writing them without importing torch."""
