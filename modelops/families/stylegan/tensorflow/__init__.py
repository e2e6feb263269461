"""Reading and converting the pickles of the TensorFlow releases."""
