"""Statistics tables and contact sheets of a dataset's splits."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image
from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from divalign_cli.datasets import Dataset, read_image
from divalign_cli.datasets.dataset import (
    compute_box_areas,
    filter_dataset_boxes,
    get_evenly_spaced_indices,
)
from divalign_cli.datasets.ignore_regions import get_classless_region_mask
from divalign_cli.datasets.image_info import compute_dataset_value_range
from divalign_cli.reports.drawing import build_contact_sheet, draw_boxes, save_image

_THIN_BOX_PIXELS = 8  # FCOS's smallest stride; a box between two grid points cannot be learned
_MIN_BOXES_PER_CLASS = 10
_SHEET_IMAGE_COUNT, _SHEET_COLUMN_COUNT, _TILE_WIDTH = 12, 4, 400


@dataclass(frozen=True)
class SplitSummary:
    """Counts of one split's images and boxes, and of the repairs made in reading it."""

    images: int
    images_without_boxes: int
    usual_size_wh: tuple[int, int]
    images_of_other_sizes: int
    boxes: int  # includes ignored boxes, as does `boxes_per_class`
    boxes_per_class: dict[str, int]
    crowd: int
    difficult: int
    ignored_regions: int  # regions without a class; not counted in `boxes`
    masks: int
    box_sizes: dict[str, int]  # COCO's small, medium and large, by the box's area
    median_box_side: float | None  # square root of the area, in pixels
    thin_boxes: int
    clipped_boxes: int
    dropped_boxes: int
    skipped: tuple[str, ...]


def summarise_split(dataset: Dataset) -> SplitSummary:
    is_classless_region = get_classless_region_mask(dataset)
    dataset = filter_dataset_boxes(dataset, ~is_classless_region)
    box_sides = np.sqrt(compute_box_areas(dataset.boxes_xyxy))
    size_bin_counts = np.bincount(np.digitize(box_sides, [32, 96]), minlength=3).tolist()
    class_counts = np.bincount(dataset.labels, minlength=len(dataset.classes)).tolist()
    (((height, width), modal_size_count),) = Counter(
        map(tuple, dataset.sizes_hw.tolist())
    ).most_common(1)
    short_sides = (dataset.boxes_xyxy[:, 2:] - dataset.boxes_xyxy[:, :2]).min(axis=1)
    return SplitSummary(
        images=len(dataset),
        images_without_boxes=int((np.diff(dataset.box_starts) == 0).sum()),
        usual_size_wh=(width, height),
        images_of_other_sizes=len(dataset) - modal_size_count,
        boxes=len(box_sides),
        boxes_per_class=dict(zip(dataset.classes, class_counts, strict=True)),
        crowd=int(dataset.crowd.sum()),
        difficult=int((dataset.difficult & ~dataset.crowd).sum()),
        ignored_regions=int(is_classless_region.sum()),
        masks=0 if dataset.masks is None else int(dataset.masks.has_mask.sum()),
        box_sizes=dict(zip(("small", "medium", "large"), size_bin_counts, strict=True)),
        median_box_side=round(float(np.median(box_sides)), 1) if len(box_sides) else None,
        thin_boxes=int((short_sides < _THIN_BOX_PIXELS).sum()),
        clipped_boxes=dataset.repairs.clipped_boxes,
        dropped_boxes=dataset.repairs.dropped_boxes,
        skipped=dataset.repairs.skipped,
    )


def build_split_summary_tables(summaries: Mapping[str, SplitSummary], console_width: int) -> Group:
    """Build tables with one column per split, as many as needed to fit `console_width`."""
    columns = {name: _build_summary_cells(summary) for name, summary in summaries.items()}
    # The splits' classes may differ.
    empty_cells = {row: 0 for cells in columns.values() for row in cells}
    columns = {name: empty_cells | cells for name, cells in columns.items()}
    rows = [row for row in empty_cells if any(cells[row] for cells in columns.values())]
    rows.sort(key=lambda row: row[0])
    available_width = console_width - min(32, max(len(label) for _, label in rows))
    splits_per_table = max(1, available_width // (max(9, *map(len, columns)) + 2))
    split_names = list(columns)
    renderables: list[Table | Text] = []
    for start in range(0, len(split_names), splits_per_table):
        table_columns = {
            name: columns[name] for name in split_names[start : start + splits_per_table]
        }
        renderables += [_build_table(table_columns, rows), Text()]
    return Group(*renderables, *(Text(line) for line in _iter_class_warnings(summaries)))


def _build_summary_cells(summary: SplitSummary) -> dict[tuple[int, str], int | str]:
    """Return the cells by (section index, row label). Rows that are 0 in all splits are hidden."""
    sections: list[Mapping[str, int | str]] = [
        {
            "Images": summary.images,
            "  without boxes": summary.images_without_boxes,
            "  usual size": "{}x{}".format(*summary.usual_size_wh),
            "  of other sizes": summary.images_of_other_sizes,
        },
        {"Boxes": summary.boxes}
        | {f"  {name}": count for name, count in summary.boxes_per_class.items()},
        {
            "Small, under 32 px": summary.box_sizes["small"],
            "Medium": summary.box_sizes["medium"],
            "Large, from 96 px": summary.box_sizes["large"],
            "Median side": f"{summary.median_box_side:.0f} px" if summary.median_box_side else "",
            f"Thinner than {_THIN_BOX_PIXELS} px": summary.thin_boxes,
            "With a mask": summary.masks,
            "Crowds, ignored": summary.crowd,
            "Difficult, ignored": summary.difficult,
            "Ignored regions": summary.ignored_regions,
        },
        {
            "Clipped boxes": summary.clipped_boxes,
            "Dropped boxes": summary.dropped_boxes,
            "Skipped problems": len(summary.skipped),
        },
    ]
    return {
        (section, label): value
        for section, cells in enumerate(sections)
        for label, value in cells.items()
    }


def _build_table(
    columns: Mapping[str, Mapping[tuple[int, str], int | str]], rows: Sequence[tuple[int, str]]
) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    table.add_column(overflow="fold")
    for name in columns:
        table.add_column(Text(name), justify="right", overflow="fold")
    for row_index, row in enumerate(rows):
        if row_index and row[0] != rows[row_index - 1][0]:
            table.add_row()
        values = [cells[row] for cells in columns.values()]
        texts = [f"{value:,}" if isinstance(value, int) else value or "-" for value in values]
        table.add_row(*map(Text, [row[1], *texts]))
    return table


def _iter_class_warnings(summaries: Mapping[str, SplitSummary]) -> Iterable[str]:
    box_counts: Counter[str] = Counter()
    for summary in summaries.values():
        box_counts.update(summary.boxes_per_class)
    present_classes = [name for name in box_counts if box_counts[name]]
    if empty_classes := [name for name in box_counts if not box_counts[name]]:
        yield f"Classes without any box: {_format_class_list(empty_classes)}."
    names_by_normalized_name: dict[str, list[str]] = {}
    for name in present_classes:
        names_by_normalized_name.setdefault(re.sub(r"[\W_]|s\W*$", "", name.casefold()), []).append(
            name
        )
    for key, names in names_by_normalized_name.items():
        if key and len(names) > 1:
            yield f"If {' and '.join(names)} are one class, merge them with --rename."
    if (train_summary := summaries.get("train") or summaries.get("all")) and train_summary.boxes:
        rare_classes = [
            name
            for name in present_classes
            if train_summary.boxes_per_class[name] < _MIN_BOXES_PER_CLASS
        ]
        if rare_classes:
            class_list = _format_class_list(rare_classes)
            yield f"Classes with under {_MIN_BOXES_PER_CLASS} boxes to learn from: {class_list}."


def _format_class_list(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")


def write_dataset_contact_sheet(dataset: Dataset, path: Path) -> None:
    """Write a contact sheet of up to 12 images with their boxes to `path`.

    Up to half are chosen to show the rarest classes; the others are evenly spaced over `dataset`.
    """
    _, first_box_indices, class_counts = np.unique(
        dataset.labels, return_index=True, return_counts=True
    )
    rare_class_indices = dataset.image_indices[
        first_box_indices[np.argsort(class_counts, kind="stable")]
    ][: _SHEET_IMAGE_COUNT // 2]
    evenly_spaced_indices = get_evenly_spaced_indices(len(dataset), _SHEET_IMAGE_COUNT)
    classes = [*dataset.classes, *(f"{name} (ignored)" for name in dataset.classes), "ignored"]
    labels = dataset.labels + len(dataset.classes) * dataset.ignored
    labels[get_classless_region_mask(dataset)] = len(classes) - 1
    tiles, value_range = [], compute_dataset_value_range(dataset)
    for index in sorted(
        list(dict.fromkeys([*rare_class_indices.tolist(), *evenly_spaced_indices.tolist()]))[
            :_SHEET_IMAGE_COUNT
        ]
    ):
        image = PIL.Image.fromarray(read_image(dataset.get_image_path(index), value_range))
        box_slice = dataset.get_box_slice(index)
        # Boxes are drawn at the tile's size, so that their lines and names stay legible.
        scale = min(_TILE_WIDTH / image.width, 2 * _TILE_WIDTH / image.height)
        size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        tile = np.asarray(image.resize(size, reducing_gap=3))
        annotated_tile = draw_boxes(
            tile, dataset.boxes_xyxy[box_slice] * scale, labels[box_slice], classes
        )
        tiles.append((dataset.get_image_path(index).name, annotated_tile))
    save_image(build_contact_sheet(tiles, _SHEET_COLUMN_COUNT, _TILE_WIDTH), path)
