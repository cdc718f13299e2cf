"""Matrix products and attention on a GPU, through tiles in shared memory. Internal."""
