"""From frames to detections: the detector protocol, scale search, tiling and post-processing."""
