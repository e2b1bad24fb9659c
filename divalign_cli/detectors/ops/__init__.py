"""Faster implementations of operations whose stock CPU kernels are slow."""
