"""`augment_preview`: contact sheets of the corruptions, or of the augmented training views."""

import logging
from collections.abc import Mapping, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from divalign_cli.corruptions import (
    CORRUPTION_NAMES,
    SEVERITIES,
    corrupt,
    is_corruption_available,
    resolve_names,
)
from divalign_cli.datasets import read_image
from divalign_cli.errors import InputError
from divalign_cli.reports.drawing import (
    build_contact_sheet,
    check_image_output_path,
    draw_boxes,
    save_image,
)
from divalign_cli.structures import Image

_DEFAULT_SEVERITY = 3
_PREVIEW_SAMPLE_COUNT = 8
_log = logging.getLogger(__name__)

CaptionedImages = list[tuple[str, Image]]


def augment_preview(
    image: str | Path | None = None,
    out: str | Path = "augment-preview.png",
    *,
    corruptions: Sequence[str] = (),
    severities: Sequence[int] = (),
    preset: str | Path | None = None,
    train: Sequence[str | Path] | str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    seed: int = 0,
    force: bool = False,
) -> Path:
    """Write a contact sheet of `image` under each corruption to `out`, and return its path.

    Without `image`, a synthetic street scene is used. With `preset`, `train` or `overrides`, the
    sheet shows the augmented views of the first training samples instead.
    `force` replaces an `out` that divalign did not write.
    """
    check_image_output_path(Path(out), input_paths=[image] if image else [], force=force)
    if seed < 0:
        raise InputError(f"--seed must be 0 or more, not {seed}.")
    if preset or train or overrides:
        if image:
            raise InputError(
                f"Training views are sampled from the training data, so {image} cannot be used. "
                "Pass --train DATA instead of an image."
            )
        from divalign_cli.settings import merge_option_overrides

        option_overrides: dict[str, Any] = {
            **merge_option_overrides(None, train, None, None, ()),
            "views.corruptions": list(corruptions),
            "seed": seed,
        }
        option_overrides["views.severities"] = list(severities)
        merged_overrides = {
            **(overrides or {}),
            **{key: value for key, value in option_overrides.items() if value},
        }
        tiles, column_count = _build_training_view_tiles(preset, merged_overrides), 4
    else:
        tiles, column_count = _build_corruption_tiles(
            _load_preview_image(image, seed), corruptions, severities, seed
        )
    save_image(build_contact_sheet(tiles, column_count), Path(out))
    return Path(out)


def _load_preview_image(image: str | Path | None, seed: int) -> Image:
    if image:
        return read_image(image)
    from divalign_cli.demo.scenes import render_sample_image

    return render_sample_image(seed)


def _build_corruption_tiles(
    image: Image, corruptions: Sequence[str], severities: Sequence[int], seed: int
) -> tuple[CaptionedImages, int]:
    """Return the captioned tiles of the contact sheet, and its column count."""
    names = resolve_names(corruptions) or tuple(filter(is_corruption_available, CORRUPTION_NAMES))
    if not corruptions and len(names) < len(CORRUPTION_NAMES):
        _log.info('Skipped frost, which needs its texture images: `pip install ".[frost]"`.')
    selected_severities = list(dict.fromkeys(severities)) or (
        SEVERITIES if corruptions else [_DEFAULT_SEVERITY]
    )
    rows = [
        [
            (f"{name} {severity}", corrupt(image, name, severity, np.random.default_rng(seed)))
            for severity in selected_severities
        ]
        for name in names
    ]
    if len(selected_severities) == 1:
        return [("clean", image), *(row[0] for row in rows)], 5
    return [tile for row in rows for tile in (("clean", image), *row)], len(selected_severities) + 1


def _build_training_view_tiles(
    preset: str | Path | None, overrides: Mapping[str, Any]
) -> CaptionedImages:
    import torch

    from divalign_cli.engine.training.data import load_training_data, resolve_data_paths
    from divalign_cli.engine.training.plan import resolve_settings
    from divalign_cli.loading.training import TrainingBatches
    from divalign_cli.objectives import get_objective_class
    from divalign_cli.runs import load_settings

    requested_settings = load_settings(preset, overrides)
    data_settings = resolve_data_paths(requested_settings.data).model_copy(
        update={"test": {}, "allow_model_labels": True}
    )
    data = load_training_data(data_settings, with_unlabelled=False)
    settings, dataset = resolve_settings(requested_settings, data, torch.device("cpu")), data.train
    view_count = get_objective_class(settings.method).views
    batches = TrainingBatches(dataset, settings, view_count, mixture=data.mixture)
    samples = (sample for step in count() for sample in batches.build_samples(step))
    tiles = []
    for sample in islice(samples, _PREVIEW_SAMPLE_COUNT):
        default_captions = ["clean", "perturbed in the network"]
        for view, corruption, name in zip(
            sample.views, sample.corruptions, default_captions, strict=False
        ):
            caption = " ".join(map(str, corruption or [name]))
            tiles.append(
                (caption, draw_boxes(view, sample.boxes_xyxy, sample.labels, dataset.classes))
            )
    return tiles
