"""Text generation: a decoder, its cache and a sampler, run token by token on one device."""
