"""Finding which tensor of one state dict is which of another, and saying so in a few rules."""
