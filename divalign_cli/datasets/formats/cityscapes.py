"""Cityscapes: boxes and masks from the visible pixels of each instance."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from divalign_cli.datasets.file_tree import FileTree, iter_listing_paths
from divalign_cli.datasets.masks import Rle
from divalign_cli.datasets.names import infer_split_type
from divalign_cli.datasets.unvalidated import (
    DatasetBuilder,
    ReadContext,
    SplitReader,
    UnvalidatedDataset,
)
from divalign_cli.media.images import open_image

CLASS_NAMES_BY_LABEL_ID = {
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
_INSTANCE_MAP_SUFFIX = "_gtfine_instanceids.png"
# An instance id is label_id * 1000 + n; a bare label id marks a group of objects (a crowd).
_INSTANCE_IDS_PER_LABEL = 1000


def find_splits(context: ReadContext) -> list[SplitReader]:
    return [
        SplitReader(
            name,
            os.path.dirname(paths[0]),
            partial(read_cityscapes_split, context, paths),
            name != "test",
        )
        for name, paths in find_instance_maps(context.tree).items()
    ]


def find_instance_maps(tree: FileTree) -> dict[str, list[str]]:
    """Return the instance map paths of each split. The test split's maps contain no objects."""
    splits: dict[str, list[str]] = defaultdict(list)
    for path in iter_listing_paths(tree.list_source_files(_INSTANCE_MAP_SUFFIX)):
        split_type = infer_split_type(tree.get_relative_path(os.path.dirname(path)))
        splits[split_type or "all"].append(path)
    return splits


def find_images(
    context: ReadContext, instance_map_paths: Sequence[str], image_suffix: str = ""
) -> list[str]:
    """Return the image path of each instance map; `image_suffix` follows "leftImg8bit" in it."""
    names = []
    for path in instance_map_paths:
        split, city, name = ("", "", *path.split(os.sep))[-3:]
        names.append(
            f"{split}/{city}/{name[: -len(_INSTANCE_MAP_SUFFIX)]}_leftImg8bit{image_suffix}.png"
        )
    image_directory = "leftImg8bit_foggy" if image_suffix else "leftImg8bit"
    return context.locator.resolve_image_paths(
        [f"{image_directory}/{name}" for name in names], context.tree.root
    )


def read_cityscapes_split(
    context: ReadContext, instance_map_paths: Sequence[str], image_suffixes: Sequence[str] = ("",)
) -> UnvalidatedDataset:
    from pycocotools import mask as coco_mask

    builder = DatasetBuilder(context.tree, list(CLASS_NAMES_BY_LABEL_ID.values()))
    image_paths = [
        image_path
        for image_suffix in image_suffixes
        for image_path in find_images(context, instance_map_paths, image_suffix)
    ]
    for path, image_path in zip(
        [*instance_map_paths] * len(image_suffixes), image_paths, strict=True
    ):
        builder.add_image(image_path, path)
        with builder.collect_parse_errors(path):
            with open_image(path) as pil_image:
                instance_map = np.asarray(pil_image)
            if instance_map.ndim != 2 or instance_map.dtype == np.uint8:
                raise ValueError("not a 16-bit map of instance ids; restore it from the download")
            builder.set_image_size(*instance_map.shape)
            for instance_id, uncompressed_rle in _iter_instance_rles(instance_map):
                rle = coco_mask.frPyObjects(uncompressed_rle, *instance_map.shape)
                x, y, width, height = coco_mask.toBbox(rle).tolist()
                builder.add_box(
                    CLASS_NAMES_BY_LABEL_ID[_get_label_id(instance_id)],
                    (x, y, x + width, y + height),
                    crowd=instance_id < _INSTANCE_IDS_PER_LABEL,
                    mask={**uncompressed_rle, "counts": rle["counts"].decode()},
                    area=sum(uncompressed_rle["counts"][1::2]),
                )
    return builder.build()


def _get_label_id(instance_id: int) -> int:
    return (
        instance_id // _INSTANCE_IDS_PER_LABEL
        if instance_id >= _INSTANCE_IDS_PER_LABEL
        else instance_id
    )


def _iter_instance_rles(instance_map: np.ndarray) -> Iterator[tuple[int, Rle]]:
    """Yield each instance id and its uncompressed RLE, in a single pass over the pixels."""
    pixels = instance_map.ravel(order="F")
    run_boundaries = np.concatenate(
        [[0], np.flatnonzero(pixels[1:] != pixels[:-1]) + 1, [pixels.size]]
    )
    run_values = pixels[run_boundaries[:-1]]
    for instance_id in np.unique(run_values).tolist():
        if _get_label_id(instance_id) in CLASS_NAMES_BY_LABEL_ID:
            run_indices = np.flatnonzero(run_values == instance_id)
            instance_boundaries = np.stack(
                [run_boundaries[run_indices], run_boundaries[run_indices + 1]], axis=1
            ).ravel()
            counts = np.trim_zeros(np.diff(instance_boundaries, prepend=0, append=pixels.size), "b")
            yield instance_id, {"size": list(instance_map.shape), "counts": counts.tolist()}
