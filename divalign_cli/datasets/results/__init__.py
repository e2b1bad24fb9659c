"""Read and write a detector's results: COCO results files and directories of YOLO text files."""

from divalign_cli.datasets.results.coco_json import ImageResults, read_results, write_results
from divalign_cli.datasets.results.lookup import CocoId

__all__ = ["CocoId", "ImageResults", "read_results", "write_results"]
