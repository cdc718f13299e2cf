"""Products whose weights and activations are both quantised."""
