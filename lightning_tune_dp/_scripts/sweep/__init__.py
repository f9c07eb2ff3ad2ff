"""A sweep, as the command sees it."""
