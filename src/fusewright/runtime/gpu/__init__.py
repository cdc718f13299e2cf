"""All of running on a GPU that is not a call to its driver."""
