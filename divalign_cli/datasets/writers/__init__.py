"""Write datasets and predicted labels to annotation files."""
