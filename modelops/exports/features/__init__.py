"""Turning Kaldi archives into the `inputs_N.bin` batches of a CTC speech model."""
