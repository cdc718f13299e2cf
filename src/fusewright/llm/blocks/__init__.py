"""What decoders are made of. A block is a record of weights, and builds its graph when called."""
