"""One call on N processes. Knows Ray and torch, never Lightning."""
