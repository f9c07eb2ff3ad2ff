"""Finding out whether work gives the same result in parts as it does whole."""
