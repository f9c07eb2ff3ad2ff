"""Programs that know nothing of this package, run as the trials of a study: by `sweep`, or by Hydra."""
