"""CVAT XML 1.1, for images and for video."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from xml.etree.ElementTree import Element

import numpy as np

from divalign_cli.datasets.formats import shapes
from divalign_cli.datasets.formats.per_split_files import (
    find_annotation_files,
    infer_split_from_path,
    locate_images,
)
from divalign_cli.datasets.formats.shapes import AnnotationShape
from divalign_cli.datasets.names import infer_split_type
from divalign_cli.datasets.parsing import MAX_DOM_FILE_BYTES, parse_boolean, parse_number, read_xml
from divalign_cli.datasets.unvalidated import (
    DatasetBuilder,
    ReadContext,
    SplitReader,
    UnvalidatedDataset,
    compute_enclosing_box,
)
from divalign_cli.errors import InputError
from divalign_cli.media.raw_image import MAX_PIXELS

_SIGNATURE_PATTERN = re.compile(rb"<(\w+:)?annotations[\s>]")
_MAX_FRAME_COUNT = 1_000_000


def find_splits(context: ReadContext) -> list[SplitReader]:
    readers = []
    for path in find_annotation_files(context, "cvat", [".xml"], _SIGNATURE_PATTERN.search):
        root = read_xml(path, MAX_DOM_FILE_BYTES)
        for element in root.iter():
            element.attrib = {key.lower(): value for key, value in element.items()}
        classes = [name.text.strip() for name in root.iterfind("meta//label/name") if name.text]
        images_by_split: dict[str, list[Element]] = defaultdict(list)
        for image in root.findall("image") or _convert_tracks_to_images(path, root):
            subset = image.get("subset", "default")
            name = infer_split_type(subset) or re.sub(r"\W+", "-", subset).strip("-")
            has_subset_name = name not in ("", "default")
            images_by_split[
                name if has_subset_name else infer_split_from_path(context, path) or "all"
            ].append(image)
        if not images_by_split:
            raise InputError(f"{path}: it has neither <image> nor <track>. Export it again.")
        readers += [
            SplitReader(name, path, partial(_read_split, context, path, name, classes, images))
            for name, images in images_by_split.items()
        ]
    return readers


def _convert_tracks_to_images(path: str, root: Element) -> list[Element]:
    """Convert the <track> elements of a video export to one <image> element per frame."""
    if len(root.findall("meta//tasks/task")) > 1:
        raise InputError(f'{path}: it contains several videos. Export it as "CVAT for images".')
    size = {side: root.findtext(f"meta//original_size/{side}", "0") for side in ("width", "height")}
    frames: dict[int, Element] = {}

    def get_or_create_frame(index: float) -> Element:
        name = f"frame_{int(index):06d}"
        return frames.setdefault(int(index), Element("image", size, name=name))

    try:
        for track in root.findall("track"):
            for shape in track:
                if not parse_boolean(shape.get("outside"), "outside"):
                    shape.set("label", track.get("label", ""))
                    get_or_create_frame(parse_number(shape.get("frame"), "frame")).append(shape)
        # Frames without a shape are background, unless the task sampled every n-th frame.
        if frames and not root.findtext("meta//frame_filter"):
            start_frame = int(
                parse_number(root.findtext("meta//start_frame") or "0", "start_frame")
            )
            frame_count = int(parse_number(root.findtext("meta//size") or "0", "size"))
            if frame_count > _MAX_FRAME_COUNT:
                raise ValueError(f"its <size> is over the limit of {_MAX_FRAME_COUNT:,} frames")
            for index in range(start_frame, start_frame + frame_count):
                get_or_create_frame(index)
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from None
    return [frames[index] for index in sorted(frames)]


def _read_split(
    context: ReadContext, path: str, split: str, classes: Sequence[str], images: Sequence[Element]
) -> UnvalidatedDataset:
    builder = DatasetBuilder(context.tree, classes)
    names = [image.get("name", "") for image in images]
    if not all(names):
        raise InputError(f"{path}: an <image> has no name. Export it again.")
    skipped_counts: Counter[str] = Counter()
    for image, name, image_path in zip(
        images, names, locate_images(context, path, names, split), strict=True
    ):
        builder.add_image(image_path, path, image.get("task_id", ""))
        with builder.collect_parse_errors(f"{path}, image {name}"):
            size_hw = [parse_number(image.get(side) or "0", side) for side in ("height", "width")]
            builder.set_image_size(*size_hw)
            parsed_shapes = [(element, _parse_shape(element, size_hw)) for element in image]
            skipped_counts.update(element.tag for element, shape in parsed_shapes if shape is None)
            shapes.add_shapes(
                builder,
                [_apply_attributes(shape, element) for element, shape in parsed_shapes if shape],
            )
    shapes.warn_skipped_shapes(path, skipped_counts)
    sources = {element.get("source") for image in images for element in image}
    return replace(
        builder.build(), is_marked_as_predicted=context.read_labels and sources == {"auto"}
    )


def _parse_shape(element: Element, size_hw: Sequence[float]) -> AnnotationShape | None:
    """Parse a <box>, <ellipse>, <polygon> or <mask>; return None for any other element."""

    def parse_attributes(*keys: str) -> list[float]:
        return [parse_number(element.get(key), f"{key} of a <{element.tag}>") for key in keys]

    name = element.get("label", "")
    degrees = parse_number(element.get("rotation") or "0", "rotation")
    if element.tag == "box":
        x1, y1, x2, y2 = parse_attributes("xtl", "ytl", "xbr", "ybr")
        if not degrees:
            return AnnotationShape(name, (x1, y1, x2, y2))
        polygon = shapes.rotate_polygon(shapes.make_rectangle_polygon(x1, y1, x2, y2), degrees)
    elif element.tag == "ellipse":
        polygon = shapes.rotate_polygon(
            shapes.make_ellipse_polygon(*parse_attributes("cx", "cy", "rx", "ry")), degrees
        )
    elif element.tag == "polygon":
        pairs = [point.split(",") for point in element.get("points", "").strip("; ").split(";")]
        if any(len(pair) != 2 for pair in pairs):
            raise ValueError("the points of a <polygon> are not of the form x,y;x,y")
        polygon = [parse_number(text, "a point of a <polygon>") for pair in pairs for text in pair]
    elif element.tag == "mask":
        left, top, width, height = map(int, parse_attributes("left", "top", "width", "height"))
        run_lengths = [
            int(parse_number(text, "a run of a <mask>"))
            for text in element.get("rle", "").split(",")
        ]
        if min(run_lengths) < 0 or not sum(run_lengths) == width * height <= MAX_PIXELS:
            raise ValueError("the run lengths of a <mask> do not sum to width * height")
        patch = np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(height, width)
        rle = shapes.encode_mask_patch(patch, left, top, size_hw)
        return AnnotationShape(name, (left, top, left + width, top + height), rle=rle)
    else:
        return None
    return AnnotationShape(name, compute_enclosing_box(polygon), polygon)


def _apply_attributes(shape: AnnotationShape, element: Element) -> AnnotationShape:
    """Return `shape` with the group id and the crowd and difficult flags of `element`."""
    enabled_flags = {
        attribute.get("name", "").lower()
        for attribute in element.findall("attribute")
        if (attribute.text or "").strip().lower() in ("true", "1")
    }
    return replace(
        shape,
        group_id=element.get("group_id", "").lstrip("0"),
        crowd=not enabled_flags.isdisjoint(("crowd", "iscrowd", "is_crowd")),
        difficult="difficult" in enabled_flags,
    )
