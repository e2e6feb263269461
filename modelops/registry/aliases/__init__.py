"""Aliases, their history, and taking turns at moving them."""
