"""Select the augmentations that preserve the classes of the training data."""
