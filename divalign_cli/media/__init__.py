"""Decoding and encoding images and video. Nothing here knows annotations."""
