"""A script, as the process of its trial sees it."""
