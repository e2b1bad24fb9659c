"""The public Python API, with one module per function."""
