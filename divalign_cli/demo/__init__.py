"""The synthetic street dataset of `divalign demo`."""
