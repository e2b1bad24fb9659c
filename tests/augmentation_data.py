"""Drawn and relabelled datasets whose classes differ by hue, mirroring, polarity or brightness."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np

from divalign_cli.datasets import Dataset, read_image

LabelledImage = tuple[np.ndarray, list[list[float]], list[int]]
"""RGB pixels, xywh boxes and labels."""
DrawObject = Callable[[np.ndarray, int, np.random.Generator], None]
"""Draws an object of the given label into a square RGB patch, in place."""

_CELL_SIDE = 48
_ARROW = np.array([[0, 0.5], [0.5, 0], [0.5, 0.3], [1, 0.3], [1, 0.7], [0.5, 0.7], [0.5, 1]])


def write_coco_dataset(
    directory: Path, classes: Sequence[str], labelled_images: Iterable[LabelledImage]
) -> Path:
    """Write `labelled_images` as JPEG files with a COCO file, and return that file's path."""
    directory.mkdir(parents=True)
    images, annotations = [], []
    for index, (pixels, boxes_xywh, labels) in enumerate(labelled_images):
        cv2.imwrite(str(directory / f"{index}.jpg"), pixels[..., ::-1])
        height, width = pixels.shape[:2]
        images.append({"id": index, "file_name": f"{index}.jpg", "width": width, "height": height})
        for box, label in zip(boxes_xywh, labels, strict=True):
            annotation = {"image_id": index, "category_id": label, "bbox": box}
            annotations.append({"id": len(annotations) + 1} | annotation)
    categories = [{"id": label, "name": name} for label, name in enumerate(classes)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (path := directory / "labels.json").write_text(json.dumps(document))
    return path


def write_drawn_dataset(
    directory: Path,
    draw_object: DrawObject,
    classes: Sequence[str],
    image_count: int,
    seed: int = 0,
) -> Path:
    """Write images with four objects of random classes each, and return the COCO file's path."""
    rng = np.random.default_rng(seed)

    def draw_image() -> LabelledImage:
        pixels = cv2.resize(rng.integers(95, 160, (4, 4, 3), np.uint8), (2 * _CELL_SIDE,) * 2)
        boxes_xywh, labels = [], rng.integers(len(classes), size=4).tolist()
        for cell_yx, label in zip(np.ndindex(2, 2), labels, strict=True):
            side = int(rng.integers(22, 40))
            y, x = np.array(cell_yx) * _CELL_SIDE + rng.integers(_CELL_SIDE - side + 1, size=2)
            draw_object(pixels[y : y + side, x : x + side], label, rng)
            boxes_xywh.append([int(x), int(y), side, side])
        noisy_pixels = (pixels + rng.normal(0, 6, pixels.shape)).clip(0, 255).astype(np.uint8)
        return noisy_pixels, boxes_xywh, labels

    return write_coco_dataset(directory, classes, (draw_image() for _ in range(image_count)))


def write_relabelled_dataset(directory: Path, dataset: Dataset, transform_name: str) -> Path:
    """Apply one of `RELABELLING_TRANSFORMS` to a random half of the images, with new classes."""
    rng = np.random.default_rng(0)

    def relabel_image(index: int) -> LabelledImage:
        pixels, rows = read_image(dataset.get_image_path(index)), dataset.get_box_slice(index)
        is_usable = ~dataset.ignored[rows]
        boxes, labels = dataset.boxes_xyxy[rows][is_usable], dataset.labels[rows][is_usable]
        if rng.random() < 0.5:
            pixels = RELABELLING_TRANSFORMS[transform_name](pixels)
            labels = labels + len(dataset.classes)
            if transform_name == "mirror":
                boxes[:, [2, 0]] = pixels.shape[1] - boxes[:, [0, 2]]
        return pixels, np.c_[boxes[:, :2], boxes[:, 2:] - boxes[:, :2]].tolist(), labels.tolist()

    classes = [*dataset.classes, *(f"{name}-{transform_name}" for name in dataset.classes)]
    return write_coco_dataset(directory, classes, map(relabel_image, range(len(dataset))))


def _shift_hue(pixels: np.ndarray) -> np.ndarray:
    """Rotate the hue by 60 degrees, which no channel permutation undoes."""
    hsv = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV)
    hsv[..., 0] = (hsv[..., 0] + 30) % 180
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)


RELABELLING_TRANSFORMS = {
    "hue": _shift_hue,
    "mirror": np.fliplr,
    "polarity": np.invert,
    "brightness": lambda pixels: pixels // 2,
}


def draw_coloured_disc(patch: np.ndarray, label: int, rng: np.random.Generator) -> None:
    """Red, green or yellow."""
    colour = np.array([(220, 40, 40), (40, 200, 90), (230, 200, 40)][label])
    _fill_disc(patch, (0.5, 0.5), 0.5, colour * rng.uniform(0.8, 1.1))


def draw_traffic_light(patch: np.ndarray, label: int, rng: np.random.Generator) -> None:
    """Red at the top, green at the bottom, or yellow in the middle, in a dark housing."""
    patch[:, len(patch) // 4 : -len(patch) // 4] = rng.integers(10, 60)
    colour = np.array([(240, 40, 30), (30, 230, 150), (240, 190, 30)][label])
    _fill_disc(patch, (0.5, (0.2, 0.8, 0.5)[label]), 0.16, colour * rng.uniform(0.8, 1.05))


def draw_arrow(patch: np.ndarray, label: int, rng: np.random.Generator) -> None:
    """Pointing left, right, up or down, in a random colour."""
    points = np.abs([label % 2, 0] - _ARROW)
    _fill_polygon(patch, points[:, ::-1] if label > 1 else points, _sample_colour(rng))


def draw_chiral_shape(patch: np.ndarray, label: int, rng: np.random.Generator) -> None:
    """An F or its mirror image, at a random multiple of 90 degrees."""
    mask = np.array([[1, 1, 1], [1, 0, 0], [1, 1, 0], [1, 0, 0], [1, 0, 0]], np.uint8)
    mask = np.rot90(mask[:, ::-1] if label else mask, rng.integers(4))
    mask = cv2.resize(mask, patch.shape[:2], interpolation=cv2.INTER_NEAREST_EXACT)
    patch[mask > 0] = _sample_colour(rng)


def draw_dark_or_bright_disc(patch: np.ndarray, label: int, rng: np.random.Generator) -> None:
    _fill_disc(patch, (0.5, 0.5), 0.5, np.full(3, (40, 215)[label] + rng.integers(-25, 25)))


def draw_polygon(patch: np.ndarray, label: int, rng: np.random.Generator) -> None:
    """A regular polygon with `label + 3` corners, at a random angle and in a random colour."""
    angles = (np.arange(label + 3) / (label + 3) + rng.random()) * 2 * np.pi
    _fill_polygon(patch, (1 + np.c_[np.cos(angles), np.sin(angles)]) / 2, _sample_colour(rng))


def draw_board_defect(patch: np.ndarray, label: int, rng: np.random.Generator) -> None:
    """An open, short, bite, spur, pin-hole or spurious copper, in black copper on white.

    Each odd label resembles the negative of the one before, with other proportions and clutter.
    """
    is_excess_copper = label % 2
    mask = np.zeros((40, 40), np.uint8)
    center = tuple(rng.integers(17, 24, 2).tolist())
    radii = (rng.integers(4, 9, 2) + 2 * is_excess_copper).tolist()
    if label < 2:
        half_width = rng.integers(3, 7) + 3 * is_excess_copper
        mask[20 - half_width : 20 + half_width] = 1
        mask[:, center[0] - radii[0] // 2 : center[0] + radii[0] // 2] = 0
    else:
        mask[:] = label >= 4
        mask[20 : 20 + rng.integers(10, 30)] = 1
        cv2.ellipse(mask, center, radii, rng.uniform(0, 180), 0, 360, 0, -1)
    if rng.random() < (0.3 if is_excess_copper else 0.7):  # the edge of a neighbouring trace
        mask[: rng.integers(2, 9)] ^= 1
    mask = cv2.resize(np.rot90(mask, rng.integers(4)), patch.shape[:2])
    patch[:] = 255 * (mask == is_excess_copper)[..., None]


def draw_character(patch: np.ndarray, label: int, rng: np.random.Generator) -> None:
    """One of 34 characters on a white tile. The last is the mirror image of the one before."""
    tile = np.full((40, 40, 3), rng.integers(200, 250), np.uint8)
    origin_xy = (rng.integers(-2, 3, 2) + np.array([8, 32])).tolist()
    character = "ABCDEGHIKMNPRTUVWXY346789aegkmrtFF"[label]
    cv2.putText(tile, character, origin_xy, cv2.FONT_HERSHEY_SIMPLEX, 1.1, (40, 40, 40), 3)
    tile = np.fliplr(tile) if label == 33 else tile
    patch[:] = cv2.resize(tile, patch.shape[:2], interpolation=cv2.INTER_AREA)


def _sample_colour(rng: np.random.Generator) -> np.ndarray:
    """Sample a colour that is clearly darker or brighter than the background."""
    return rng.integers(0, 90, 3) + 165 * rng.integers(2)


def _fill_disc(
    patch: np.ndarray, center_xy: tuple[float, float], radius: float, colour: np.ndarray
) -> None:
    y, x = (np.indices(patch.shape[:2]) + 0.5) / len(patch)
    patch[np.hypot(x - center_xy[0], y - center_xy[1]) < radius] = colour.clip(0, 255)


def _fill_polygon(patch: np.ndarray, points_xy: np.ndarray, colour: np.ndarray) -> None:
    cv2.fillPoly(patch, [np.rint(points_xy * (len(patch) - 1)).astype(np.int32)], colour.tolist())
