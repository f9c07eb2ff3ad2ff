"""One rank's process: its device, environment and random generators."""
