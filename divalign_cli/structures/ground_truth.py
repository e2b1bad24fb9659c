"""The annotations of one training image, as tensors."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class GroundTruth:
    """One image's annotations, in the pixel coordinates of the network input."""

    boxes_xyxy: Tensor  # (N, 4) fp32
    labels: Tensor  # (N,), 0..K-1
    ignored_xyxy: Tensor  # (M, 4), crowd and difficult boxes: neither positive nor negative
    masks: Tensor | None = None  # (N, H, W) uint8
    confidences: Tensor | None = None  # (N,), each pseudo-label's probability of being correct
    # (K,) bool, the classes that are annotated in this image; None for all. An object of another
    # class may be anywhere, so that class has no negatives here.
    labelled_class_mask: Tensor | None = None
