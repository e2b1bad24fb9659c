"""The records that cross layers.

The names exported here need no torch. `image_batch` and `ground_truth` hold the tensor records.
"""

from divalign_cli.structures.detections import Detections, DetectionTable, FrameResult
from divalign_cli.structures.image import Image, check_image

__all__ = ["VAL_DOMAIN", "DetectionTable", "Detections", "FrameResult", "Image", "check_image"]

VAL_DOMAIN = "val"
"""The name of the validation set among a run's domains."""
