import re
from xml.etree import ElementTree

import numpy as np
import PIL.Image
import pytest

from divalign_cli.datasets import read_image
from divalign_cli.reports.drawing import draw_boxes, get_class_colour, save_image
from divalign_cli.reports.plotting import open_figure_file
from divalign_cli.runs import Run
from divalign_cli.runtime.generated_images import RUN_IMAGE_FILE_NAMES, is_generated_image

NOISE = np.random.default_rng(0).integers(0, 256, (120, 160, 3), np.uint8)


def assert_valid_xref_offset(path):
    content = path.read_bytes()
    offset = int(re.search(rb"\nstartxref\s+(\d+)\s+%%EOF\s*$", content)[1])
    assert content[offset:].startswith(b"xref")


@pytest.mark.parametrize("suffix", ["png", "JPG", "jpeg", "webp", "bmp", "tif", "tiff", "pdf"])
def test_saved_image_is_recognised_and_valid(tmp_path, suffix):
    save_image(NOISE, path := tmp_path / f"sheet.{suffix}")
    PIL.Image.fromarray(NOISE).save(photo_path := tmp_path / f"photo.{suffix}")
    assert (is_generated_image(path), is_generated_image(photo_path)) == (True, False)
    if suffix == "pdf":
        assert_valid_xref_offset(path)
    else:
        assert read_image(path).shape == NOISE.shape


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_saved_plot_is_recognised_and_valid(tmp_path, suffix):
    with open_figure_file(path := tmp_path / f"plot.{suffix}", (2, 2)) as figure:
        figure.text(0.5, 0.5, "text")
    assert is_generated_image(path)
    {"png": read_image, "svg": ElementTree.parse, "pdf": assert_valid_xref_offset}[suffix](path)


def test_run_image_names_match_run_artifacts(tmp_path):
    names = {path.name for path in Run(tmp_path).list_artifact_paths() if path.suffix == ".png"}
    assert names == set(RUN_IMAGE_FILE_NAMES)


def test_outline_is_two_pixels_wide_with_a_dark_edge_on_small_images():
    colour = get_class_colour(0)
    black, tinted = (
        draw_boxes(np.full((216, 384, 3), fill, np.uint8), [[50, 50, 150, 150]], [0], ["a"])
        for fill in (0, colour)
    )
    assert (black[100, 50:52] == colour).all()
    assert tinted[100, 52].max() < 64
