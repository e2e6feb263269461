"""Writing a generator in the formats of other repositories."""
