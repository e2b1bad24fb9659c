"""Apple's Create ML JSON: one file per split, or one per image as exported by labelImg."""

import re

import msgspec

from divalign_cli.datasets.file_tree import get_stem, iter_listing_paths
from divalign_cli.datasets.formats.per_image_files import (
    PerImageLabelReader,
    find_matching_directories,
)
from divalign_cli.datasets.formats.per_split_files import (
    add_image_records,
    find_annotation_files,
    make_split_readers,
)
from divalign_cli.datasets.parsing import (
    MAX_DOM_FILE_BYTES,
    MAX_SMALL_FILE_BYTES,
    read_json,
    validate_numbers,
)
from divalign_cli.datasets.unvalidated import (
    DatasetBuilder,
    ReadContext,
    SplitReader,
    UnvalidatedDataset,
)

_SIGNATURE_PATTERN = re.compile(rb'^\s*\[.*"coordinates"\s*:\s*{', re.DOTALL)


class _Coordinates(msgspec.Struct, gc=False):
    x: float  # x and y are the box centre
    y: float
    width: float
    height: float


class _Object(msgspec.Struct, gc=False):
    label: str | int
    coordinates: _Coordinates


class _Image(msgspec.Struct, gc=False):
    image: str = ""
    imagefilename: str = ""
    annotations: list[_Object] | None = None
    annotation: list[_Object] | None = None


def find_splits(context: ReadContext) -> list[SplitReader]:
    if listing := find_matching_directories(context, ".json", _SIGNATURE_PATTERN.search):
        image_stems = set(map(get_stem, iter_listing_paths(context.tree.image_listing)))
        if not image_stems.isdisjoint(map(get_stem, iter_listing_paths(listing))):
            return PerImageLabelReader(
                context, listing, _parse_per_image_file, box_format="centre"
            ).find_splits()
    paths = find_annotation_files(context, "createml", [".json"], _SIGNATURE_PATTERN.search)
    return make_split_readers(context, paths, _read_split)


def _read_split(context: ReadContext, path: str) -> UnvalidatedDataset:
    builder = DatasetBuilder(context.tree)
    images = read_json(path, list[_Image], MAX_DOM_FILE_BYTES)
    add_image_records(
        context,
        builder,
        path,
        [(image.image or image.imagefilename, image) for image in images],
        _add_boxes,
    )
    return builder.build(box_format="centre")


def _parse_per_image_file(builder: DatasetBuilder, path: str) -> str:
    images = read_json(path, list[_Image], MAX_SMALL_FILE_BYTES)
    if len(images) > 1:
        raise ValueError(f"it is named after one image, but describes {len(images)}. Rename it")
    for image in images:
        _add_boxes(builder, image)
    return "".join(image.image or image.imagefilename for image in images)


def _add_boxes(builder: DatasetBuilder, image: _Image) -> None:
    for annotation in image.annotations or image.annotation or ():
        x, y, width, height = validate_numbers(
            msgspec.structs.astuple(annotation.coordinates), str(annotation.label)
        )
        box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        builder.add_box(str(annotation.label), box)
