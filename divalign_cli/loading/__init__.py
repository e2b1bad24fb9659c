"""Data loading: batch sampling, geometric and photometric augmentation, padding and prefetching."""
