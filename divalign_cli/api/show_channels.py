"""`show_channels`: draw the activation maps of a backbone's most active channels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from divalign_cli.datasets import read_image
from divalign_cli.errors import InputError
from divalign_cli.reports.detection_sheet import MAX_TILE_COUNT, resize_to_tile
from divalign_cli.reports.drawing import (
    build_contact_sheet,
    check_image_output_path,
    draw_heatmap,
    save_image,
)
from divalign_cli.runs import find_run


def show_channels(
    out: str | Path,
    images: Sequence[str | Path],
    run: str | Path | None = None,
    *,
    stride: int | None = None,
    channels: int = 5,
    device: str = "auto",
    force: bool = False,
) -> list[int]:
    """Draw the `channels` most active channels of the backbone stage at `stride` on each image.

    Returns the channel indices. They are selected by mean peak activation over all `images`, and
    each has one colour scale, so that it can be compared between a source and a target image.
    `force` replaces an `out` that divalign did not write.
    """
    check_image_output_path(Path(out), input_paths=images, force=force)
    if not 1 <= channels * len(images) <= MAX_TILE_COUNT:
        raise InputError(
            f"--channels times the number of images must be from 1 to {MAX_TILE_COUNT}, "
            f"not {channels} x {len(images)}."
        )
    resolved_run = find_run(run)
    decoded_images = [read_image(path, resolved_run.settings.input.value_range) for path in images]

    from divalign_cli.engine.inference.torch_detector import TorchDetector
    from divalign_cli.loading.geometry import compute_input_hw, resize_image

    detector = TorchDetector.from_run(resolved_run, device)
    strides = list(detector.network.backbone.channels)
    stride = stride or (16 if 16 in strides else strides[-1])
    if stride not in strides:
        raise InputError(f"This backbone has stages at the strides {strides}, not {stride}.")
    feature_maps = []
    for image in decoded_images:
        input_hw = compute_input_hw(image.shape[0], image.shape[1], resolved_run.settings.input)
        feature_maps.append(detector.compute_feature_map(resize_image(image, input_hw), stride))
    peak_activations = np.array(
        [feature_map.max(axis=(1, 2)) for feature_map in feature_maps]
    )  # (images, C)
    top_channels = np.argsort(-peak_activations.mean(0), kind="stable")[:channels].tolist()
    tiles = []
    for path, image, feature_map in zip(images, decoded_images, feature_maps, strict=True):
        tile = resize_to_tile(image)[0]
        tiles.append((Path(path).name, tile))
        for channel in top_channels:
            heatmap = feature_map[channel] / max(peak_activations[:, channel].max(), 1e-12)
            tiles.append((f"stride {stride}, channel {channel}", draw_heatmap(tile, heatmap)))
    save_image(build_contact_sheet(tiles, 1 + len(top_channels)), Path(out))
    return top_channels
