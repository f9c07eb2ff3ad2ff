"""One rank's part in Lightning's loops: the step, evaluation, gradients."""
