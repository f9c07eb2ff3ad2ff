"""The `lightning-tune-dp` command."""
