"""The second way: the step runs as written, and only the calls of its layers are divided."""
