"""Training, inference, evaluation, analysis and export: the implementation of the public API."""
