"""Moving a running fit to another set of ranks, between two steps. Rank 0 keeps its objects."""
