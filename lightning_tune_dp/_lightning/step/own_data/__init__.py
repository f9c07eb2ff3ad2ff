"""Training as under plain DDP: each rank has data of its own, and its loss is taken for a mean over those samples."""
