"""Training: load the data, resolve the settings, run the training loop and save the run."""
