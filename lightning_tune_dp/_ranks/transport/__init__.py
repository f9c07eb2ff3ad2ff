"""How objects and tensors get from one rank to another."""
