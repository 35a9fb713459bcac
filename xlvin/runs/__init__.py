"""Training runs: the run directory's format, its checkpoints and logs, and the training loop that writes them."""
