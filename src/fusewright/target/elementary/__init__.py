"""Elementary functions built from arithmetic alone, since a GPU has no math library."""
