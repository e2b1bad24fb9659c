"""Split datasets into training and validation sets, and detect leakage between splits."""
