"""Strategies, launcher, batches, metrics, predictions and callbacks. Never handles an actor."""
