"""One file for each thing that a user asks for, and the steps of training."""
