"""The jobs of a Hydra multirun, as the trials of a study that nobody sees."""
