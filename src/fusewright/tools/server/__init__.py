"""A generator behind OpenAI's protocol."""
