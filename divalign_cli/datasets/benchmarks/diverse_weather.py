"""Diverse Weather (Wu and Deng, CVPR 2022): train on clear daytime, test on four conditions."""

from divalign_cli.datasets.benchmarks.base import (
    Benchmark,
    BenchmarkVariant,
    ExpectedSplit,
    find_voc_roots,
    make_voc_split,
)
from divalign_cli.datasets.unvalidated import ReadContext, SplitReader

_CLASSES = ("bus", "bike", "car", "motor", "person", "rider", "truck")
_DIRECTORY_PATTERNS = {
    "day-clear": "day(time)?(clear|sunny)",
    "night-clear": "night(clear|sunny)",
    "dusk-rainy": "duskrainy",
    "night-rainy": "nightrainy",
    "day-foggy": "day(time)?foggy",
}


def _find_splits(context: ReadContext, _: BenchmarkVariant) -> list[SplitReader]:
    readers = []
    for name, root in find_voc_roots(context.tree, _DIRECTORY_PATTERNS).items():
        if name == "day-clear":
            readers += [
                make_voc_split(context, "train", root, "train"),
                make_voc_split(context, name, root, "test"),
            ]
        else:  # the authors evaluate the other conditions on their `train.txt`
            readers.append(make_voc_split(context, name, root, "train"))
    return readers


def _make_expected_split(directory: str, image_count: int, *box_counts: int) -> ExpectedSplit:
    """Describe a split; `box_counts` follow `_CLASSES`, as published in WoojuLee24/OA-DG."""
    return ExpectedSplit(
        f"{directory}/VOC2007", image_count, dict(zip(_CLASSES, box_counts, strict=False))
    )


DIVERSE_WEATHER = Benchmark(
    _CLASSES,
    {
        "train": _make_expected_split("daytime_clear", 19_395),
        "day-clear": _make_expected_split(
            "daytime_clear", 8_313, 1738, 1046, 95339, 537, 12309, 787, 5029
        ),
        "night-clear": _make_expected_split(
            "Night-Sunny", 26_158, 2012, 1410, 241616, 665, 17566, 841, 4853
        ),
        "dusk-rainy": _make_expected_split(
            "dusk_rainy", 3_501, 820, 322, 34240, 110, 5144, 169, 2235
        ),
        "night-rainy": _make_expected_split(
            "night_rainy", 2_494, 248, 121, 21655, 49, 1532, 71, 499
        ),
        "day-foggy": _make_expected_split(
            "daytime_foggy", 3_775, 554, 4920, 33392, 911, 21530, 2363, 736
        ),
    },
    _find_splits,
)
