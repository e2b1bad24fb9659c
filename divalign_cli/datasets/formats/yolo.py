"""YOLO text labels (boxes or polygons), as written by Ultralytics, Darknet and annotation tools."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

from divalign_cli.datasets.file_tree import (
    DirectoryListing,
    FileTree,
    filter_by_suffix,
    get_stem,
    get_suffix,
    iter_listing_paths,
    list_files_by_suffix,
    resolve_path_case,
    walk_directory,
)
from divalign_cli.datasets.formats import yolo_config
from divalign_cli.datasets.formats.per_image_files import (
    PerImageLabelReader,
    add_background_images,
    find_label_directories,
    find_matching_directories,
)
from divalign_cli.datasets.formats.yolo_config import YoloConfig
from divalign_cli.datasets.formats.yolo_coordinates import (
    MAX_NORMALIZED_COORDINATE,
    PolygonValidator,
    check_normalized_coordinates,
    convert_cxcywh_to_xyxy,
)
from divalign_cli.datasets.image_locator import replace_path_component
from divalign_cli.datasets.names import (
    format_count,
    infer_split_type,
    normalize_name,
    strip_upload_prefix,
    to_upload_name,
)
from divalign_cli.datasets.parsing import (
    parse_number,
    parse_numeric_rows,
    read_file_head,
    read_lines,
    read_records,
)
from divalign_cli.datasets.unvalidated import (
    DatasetBuilder,
    ReadContext,
    SplitReader,
    UnvalidatedDataset,
    ValidationProblem,
    compute_enclosing_box,
)
from divalign_cli.errors import InputError
from divalign_cli.media.images import IMAGE_SUFFIXES

_log = logging.getLogger(__name__)

_IMAGE_DIRECTORY_NAMES = ("images", "jpegimages")


def find_splits(context: ReadContext) -> list[SplitReader]:
    tree = context.tree
    config = yolo_config.find_yolo_config(tree)
    listing = filter_label_files(
        find_label_directories(context, "yolo", ".txt", _matches_normalized_labels)
    )
    pixel_listing = filter_label_files(
        find_matching_directories(context, ".txt", _matches_pixel_labels)
    )
    if pixel_listing := {
        directory: file_names
        for directory, file_names in pixel_listing.items()
        if directory not in listing
    }:
        image_stems = set(map(get_stem, iter_listing_paths(tree.image_listing)))
        listing |= {
            directory: file_names
            for directory, file_names in pixel_listing.items()
            if not image_stems.isdisjoint(map(get_stem, file_names))
        }
    if config is None and not listing and (config := _infer_config_from_images(tree)) is None:
        return []
    config = config or YoloConfig()

    @cache
    def get_config(directory: str) -> YoloConfig:
        nearest_config = (
            config if config.class_names else yolo_config.find_nearest_yolo_config(directory, tree)
        )
        if not nearest_config.class_names:
            _log.warning(
                "%s: found no class names, so the class ids are used as names. "
                "Add classes.txt with one name per line.",
                directory,
            )
        return replace(
            nearest_config, has_keypoints=nearest_config.has_keypoints or config.has_keypoints
        )

    class_names = get_config(next(iter(listing))).class_names if listing else config.class_names
    statistics = _LabelStatistics()
    parse_file = partial(_parse_file, get_config=get_config, statistics=statistics)
    label_reader = PerImageLabelReader(
        context,
        listing,
        parse_file,
        [*class_names.values()],
        is_normalized=True,
        box_format="centre",
    )
    if splits := config.split_paths or yolo_config.find_image_lists(tree):
        if tree.source_file:  # the source is the YAML file, so search its whole directory
            label_reader = replace(
                label_reader,
                label_directories=filter_label_files(filter_by_suffix(tree.listing, [".txt"])),
            )
        readers = [
            _make_split_reader(label_reader, name, source_paths)
            for name, source_paths in splits.items()
        ]
    else:
        readers = label_reader.find_splits()
    return [
        replace(reader, read=partial(_read_and_check_split, reader, class_names, statistics))
        for reader in readers
    ]


def _matches_normalized_labels(head: bytes) -> bool:
    """Return whether a row has a class id and normalized coordinates, not just any numbers."""
    return any(
        max(map(abs, row[1:5])) <= MAX_NORMALIZED_COORDINATE for row in parse_numeric_rows(head)
    )


def _matches_pixel_labels(head: bytes) -> bool:
    """Return whether every row has a class id and a box or polygon, possibly not normalized."""
    rows = parse_numeric_rows(head)
    return bool(rows) and all(len(row) % 2 and row[0] in range(100) for row in rows)


@dataclass
class _LabelStatistics:
    """State accumulated over label lines, for checks that a single line cannot decide."""

    class_ids: set[float] = field(default_factory=set)
    polygon_validator: PolygonValidator = field(default_factory=PolygonValidator)


def _read_and_check_split(
    reader: SplitReader, class_names: dict[int, str], statistics: _LabelStatistics
) -> UnvalidatedDataset:
    """Read a split and add its systematic problems, which skipping some files would only hide."""
    statistics.polygon_validator = PolygonValidator()
    unvalidated = reader.read()
    problems = [*unvalidated.problems, *statistics.polygon_validator.get_problems()]
    if (
        0 in class_names
        and 0 not in statistics.class_ids
        and max(statistics.class_ids, default=0) == max(class_names) + 1
    ):
        problems.append(
            ValidationProblem(
                f"{reader.source_path}: the class ids appear to start at 1, not at 0. "
                "Subtract 1 from each class id, or prepend an unused class name."
            )
        )
    return replace(unvalidated, problems=problems)


def _infer_config_from_images(tree: FileTree) -> YoloConfig | None:
    """Return a config if the source is an `images` directory with a sibling `labels` directory.

    Ultralytics accepts such a source. Returns None for any other layout.
    """
    label_root = resolve_path_case(
        replace_path_component(tree.root, _IMAGE_DIRECTORY_NAMES, "labels")
    )
    if tree.source_file or label_root == tree.root:
        return None
    splits: dict[str, list[str]] = {}
    is_labelled = False
    for directory in tree.image_listing:
        heads = map(read_file_head, _index_label_files(directory).values())
        is_labelled = is_labelled or any(
            _matches_normalized_labels(head) or _matches_pixel_labels(head) for head in heads
        )
        source_paths = splits.setdefault(
            infer_split_type(tree.get_relative_path(directory)) or "all", []
        )
        if not any(directory.startswith(source_path + os.sep) for source_path in source_paths):
            source_paths.append(directory)
    return (
        replace(yolo_config.find_nearest_yolo_config(label_root, tree), split_paths=splits)
        if is_labelled
        else None
    )


def filter_label_files(listing: DirectoryListing) -> DirectoryListing:
    """Return `listing` without class name lists, image lists, and README and licence files."""

    def is_label_file(directory: str, name: str) -> bool:
        if yolo_config.is_non_label_text_file(name):
            return False
        has_split_name = name[:-4].isalpha() and infer_split_type(name[:-4])
        return not (has_split_name and yolo_config.is_image_list(os.path.join(directory, name)))

    filtered_listing = {
        directory: [name for name in names if is_label_file(directory, name)]
        for directory, names in listing.items()
    }
    return {directory: names for directory, names in filtered_listing.items() if names}


def _make_split_reader(
    label_reader: PerImageLabelReader, split_name: str, source_paths: Sequence[str]
) -> SplitReader:
    is_labelled = any(
        os.path.isfile(source_path) or any(map(_index_label_files, _list_images(source_path)))
        for source_path in source_paths
    )
    return SplitReader(
        split_name,
        source_paths[0],
        partial(_read_split, label_reader, split_name, source_paths),
        is_labelled,
    )


def _list_images(source_path: str) -> DirectoryListing:
    return filter_by_suffix(walk_directory(source_path), IMAGE_SUFFIXES)


def _index_label_files(image_directory: str) -> dict[str, str]:
    """Map stems, exact and normalized, to the label paths for `image_directory`.

    Uses the first of these with label files: the parallel `labels` directory, a `labels`
    subdirectory, `image_directory` itself.
    """
    parallel_directory = replace_path_component(image_directory, _IMAGE_DIRECTORY_NAMES, "labels")
    for directory in (parallel_directory, os.path.join(image_directory, "labels"), image_directory):
        if listing := filter_label_files(
            list_files_by_suffix(resolve_path_case(directory), [".txt"])
        ):
            by_exact_stem = {get_stem(path): path for path in iter_listing_paths(listing)}
            by_original_stem = {
                normalize_name(strip_upload_prefix(name)): path
                for name, path in by_exact_stem.items()
            }
            return (
                by_original_stem
                | {normalize_name(name): path for name, path in by_exact_stem.items()}
                | by_exact_stem
            )
    return {}


def _read_split(
    label_reader: PerImageLabelReader, split: str, source_paths: Sequence[str]
) -> UnvalidatedDataset:
    """Read a split defined by `source_paths`: image directories, image files or image lists."""
    context = label_reader.context
    get_label_paths = cache(_index_label_files)

    def find_label_path(image_path: str) -> str | None:
        label_by_stem, name = get_label_paths(os.path.dirname(image_path)), get_stem(image_path)
        stem_variants = (
            name,
            normalize_name(name),
            os.path.basename(image_path),
            normalize_name(to_upload_name(name)),
        )
        return next(filter(None, map(label_by_stem.get, stem_variants)), None)

    images_by_source: dict[str, list[str]] = {}
    orphan_pairs: list[tuple[str, str]] = []  # (expected image path, label path) of missing images
    for source_path in source_paths:
        if os.path.isdir(source_path):
            images_by_source[source_path] = []
            for directory, names in (_list_images(source_path) or {source_path: []}).items():
                images_by_source[source_path] += (
                    source_images := [*iter_listing_paths({directory: names})]
                )
                image_suffix = os.path.splitext(names[0])[1] if names else ".jpg"
                unmatched_labels = set(get_label_paths(directory).values()).difference(
                    map(find_label_path, source_images)
                )
                orphan_pairs += [
                    (os.path.join(directory, get_stem(orphan_path) + image_suffix), orphan_path)
                    for orphan_path in sorted(unmatched_labels)
                ]
        elif get_suffix(source_path) in IMAGE_SUFFIXES:
            images_by_source[source_path] = [source_path]
        else:
            entries = list(dict.fromkeys(line for _, line in read_lines(source_path)))
            images_by_source[source_path] = context.locator.resolve_image_paths(
                entries, os.path.dirname(source_path), split
            )
    _reject_overlapping_sources(images_by_source)
    image_paths = [
        image_path for source_images in images_by_source.values() for image_path in source_images
    ]
    builder = DatasetBuilder(context.tree, label_reader.classes)
    pairs = [
        (
            image_path,
            find_label_path(image_path) or label_reader.label_path_by_image.get(image_path),
        )
        for image_path in image_paths
    ]
    for image_path, label_path in pairs + orphan_pairs:
        if label_path:
            builder.add_image(image_path, label_path)
            with builder.collect_parse_errors(label_path):
                label_reader.parse_file(builder, label_path)
        elif not os.path.isfile(image_path):
            builder.add_image(image_path, source_paths[0])
    added_paths = set(builder.image_paths)
    add_background_images(
        context,
        builder,
        [image_path for image_path in image_paths if image_path not in added_paths],
    )
    return builder.build(has_normalized_coordinates=True, box_format="centre")


def _reject_overlapping_sources(images_by_source: dict[str, list[str]]) -> None:
    source_by_image: dict[str, str] = {}
    for source_path, images in images_by_source.items():
        if duplicates := [
            image
            for image in images
            if source_by_image.setdefault(image, source_path) != source_path
        ]:
            raise InputError(
                f"{source_by_image[duplicates[0]]} and {source_path} belong to the same split, "
                f"and share {format_count(len(duplicates), 'image')} "
                f"(first: {os.path.basename(duplicates[0])}). "
                "Keep one of them, or name only one in the YAML or .data file."
            )


def _parse_file(
    builder: DatasetBuilder,
    path: str,
    get_config: Callable[[str], YoloConfig],
    statistics: _LabelStatistics,
) -> None:
    config = get_config(os.path.dirname(path))
    for line_number, (class_field, *number_fields) in read_records(path):
        try:
            statistics.class_ids.add(class_id := parse_number(class_field, "the class number"))
            name = _get_class_name(class_id, config.class_names)
            coordinate_fields = number_fields[:4] if config.has_keypoints else number_fields
            values = [parse_number(text, "a coordinate") for text in coordinate_fields]
            if len(values) == 4:
                box, mask = convert_cxcywh_to_xyxy(values), None
            elif len(values) >= 6 and len(values) % 2 == 0:
                statistics.polygon_validator.add_polygon(f"{path}, line {line_number}", values)
                box, mask = compute_enclosing_box(values), [values]
            else:
                raise ValueError(
                    f"{len(values)} numbers follow the class, but a box has 4 (centre x, "
                    "centre y, width, height) and a polygon has pairs. Remove any score or track "
                    'id; for keypoints, add "kpt_shape" to the YAML'
                )
            check_normalized_coordinates(values)
            builder.add_box(name, box, mask=mask)
        except ValueError as error:
            builder.add_problem(f"{path}, line {line_number}: {error}.")
            return  # the remaining lines almost always have the same error


def _get_class_name(class_id: float, class_names: dict[int, str]) -> str:
    if class_id < 0 or not class_id.is_integer():
        raise ValueError(f"the class id is {class_id:g}, but must be a non-negative integer")
    if class_names and class_id not in class_names:
        raise ValueError(
            f"class {class_id:.0f} has no name: "
            f"the names are for {min(class_names)} to {max(class_names)}. "
            "Add the name, or number the classes from 0"
        )
    return class_names.get(int(class_id), f"{class_id:.0f}")
