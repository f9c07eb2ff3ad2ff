"""A snapshot of a running fit: all that Lightning's checkpoint lacks, for the fit to go on as if unbroken."""
