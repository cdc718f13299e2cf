"""Files that are read into memory, and files that are written whole or not at all."""
