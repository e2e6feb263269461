"""Making versions, exports and evaluations: complete or not at all, and once however many try."""
