"""`optimize`: the study stays with the caller, and the objective runs in trials."""
