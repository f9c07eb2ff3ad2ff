"""Reporting, pruning and resuming."""
