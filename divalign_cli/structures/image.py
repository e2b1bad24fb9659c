"""The array type of a decoded image."""

import numpy as np
from numpy.typing import NDArray

from divalign_cli.errors import InputError

Image = NDArray[np.uint8]
"""(H, W, 3) RGB."""


def check_image(image: object) -> None:
    """Raise `InputError` unless `image` is a non-empty (H, W, 3) uint8 array."""
    if not isinstance(image, np.ndarray):
        description = f"a {type(image).__name__}"
    elif image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        description = f"{image.dtype} of shape {image.shape}"
    else:
        return
    raise InputError(
        f"The image must be a uint8 array of shape (height, width, 3), not {description}. "
        "divalign_cli.read_image(path) returns one."
    )
