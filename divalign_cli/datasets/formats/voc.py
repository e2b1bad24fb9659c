"""Pascal VOC XML: one file per image."""

import math
import re
from xml.etree.ElementTree import Element

from divalign_cli.datasets.formats import shapes
from divalign_cli.datasets.formats.per_image_files import (
    PerImageLabelReader,
    find_label_directories,
)
from divalign_cli.datasets.parsing import parse_boolean, parse_number, read_xml
from divalign_cli.datasets.unvalidated import (
    DatasetBuilder,
    ReadContext,
    SplitReader,
    compute_enclosing_box,
)

_SIGNATURE_PATTERN = re.compile(rb"<(\w+:)?annotation[\s>/]")
_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_ROTATED_BOX_TAGS = ("cx", "cy", "w", "h", "angle")

_BoxXyxy = tuple[float, float, float, float]


def find_splits(context: ReadContext) -> list[SplitReader]:
    return PerImageLabelReader(
        context,
        find_label_directories(context, "voc", ".xml", _SIGNATURE_PATTERN.search),
        parse_voc_file,
    ).find_splits()


def parse_voc_file(builder: DatasetBuilder, path: str) -> str | None:
    root = read_xml(path)
    if root.tag != "annotation":
        raise ValueError(f"the root element is <{root.tag}>, but VOC requires <annotation>")
    if (size := root.find("size")) is not None:
        builder.set_image_size(_parse_dimension(size, "height"), _parse_dimension(size, "width"))
    # Only direct children are read, because a person's <part> has a name and box of its own.
    for object_number, object_element in enumerate(root.iter("object"), 1):
        try:
            name = object_element.findtext("name", "")
            difficult = parse_boolean(object_element.findtext("difficult"), "<difficult>")
            if not (
                box_elements := object_element.findall("bndbox")
                or object_element.findall("robndbox")
            ):
                raise ValueError("<bndbox> is missing")
            for box_element in box_elements:
                corners, degrees = (
                    _parse_bndbox(box_element, object_element)
                    if box_element.tag == "bndbox"
                    else _parse_robndbox(box_element)
                )
                polygons = (
                    [shapes.rotate_polygon(shapes.make_rectangle_polygon(*corners), degrees)]
                    if degrees
                    else []
                )
                corners = compute_enclosing_box(polygons[0]) if polygons else corners
                builder.add_box(name, corners, difficult=difficult, mask=polygons)
        except ValueError as error:
            builder.add_problem(f"{path}, object {object_number}: {error}.")
    return root.findtext("filename", "").strip()


def _parse_bndbox(box_element: Element, object_element: Element) -> tuple[_BoxXyxy, float]:
    """Return the xyxy box and rotation in degrees of a <bndbox>.

    VOC coordinates are 1-based and inclusive. CVAT stores the rotation as an object attribute.
    """
    x1, y1, x2, y2 = (parse_number(box_element.findtext(tag), f"<{tag}>") for tag in _CORNER_TAGS)
    attributes = object_element.find("attributes")
    angle = None if attributes is None else attributes.findtext("attribute[name='rotation']/value")
    return (x1 - 1, y1 - 1, x2, y2), parse_number(angle or "0", "the rotation")


def _parse_robndbox(box_element: Element) -> tuple[_BoxXyxy, float]:
    """Return the unrotated xyxy box and rotation in degrees of roLabelImg's <robndbox>.

    The element stores the centre, the size and an angle in radians.
    """
    x, y, width, height, angle = (
        parse_number(box_element.findtext(tag), f"<{tag}>") for tag in _ROTATED_BOX_TAGS
    )
    return (x - width / 2, y - height / 2, x + width / 2, y + height / 2), math.degrees(angle)


def _parse_dimension(size: Element, tag: str) -> float:
    return parse_number(size.findtext(tag, "").strip() or "0", f"<{tag}>")
