"""Averaged (EMA) weights, and the step that puts them in use."""
