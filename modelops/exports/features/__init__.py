"""Kaldi archives to the `inputs_N.bin` batches of a CTC speech model."""
