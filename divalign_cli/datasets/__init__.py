"""Parse annotations in any supported format into a validated `Dataset`. Imports no torch."""

from divalign_cli.datasets.classes import match_classes as match_classes
from divalign_cli.datasets.dataset import Dataset as Dataset
from divalign_cli.datasets.dataset import select_subset as select_subset
from divalign_cli.datasets.image_info import (
    compute_dataset_fingerprint as compute_dataset_fingerprint,
)
from divalign_cli.datasets.load import get_data_root as get_data_root
from divalign_cli.datasets.load import list_split_names as list_split_names
from divalign_cli.datasets.load import load_dataset as load_dataset
from divalign_cli.datasets.options import ReadOptions as ReadOptions
from divalign_cli.datasets.splits.holdout import split_dataset as split_dataset
from divalign_cli.datasets.splits.leakage import warn_split_leakage as warn_split_leakage
from divalign_cli.datasets.writers.coco import write_coco as write_coco
from divalign_cli.media.images import IMAGE_SUFFIXES as IMAGE_SUFFIXES
from divalign_cli.media.images import read_image as read_image
