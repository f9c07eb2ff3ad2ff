"""All that leans on the insides of Ray and torch."""
