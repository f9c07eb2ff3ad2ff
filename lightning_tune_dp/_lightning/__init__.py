"""Strategies, launcher, batches, metrics, predictions and callbacks. Never handles an actor."""

from lightning_tune_dp._lightning import stored_paths

stored_paths.keep_alive()
