"""A Hugging Face checkpoint as a decoder on the graph builder."""
