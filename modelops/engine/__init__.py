"""Steps: planning them, running them, and accounting for what they did."""
