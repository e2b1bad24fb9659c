import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from divalign_cli.errors import InputError
from divalign_cli.reports.drawing import (
    build_contact_sheet,
    draw_boxes,
    get_class_colour,
    save_image,
)

BLACK_IMAGE = np.zeros((100, 160, 3), np.uint8)
BLACK_IMAGE.flags.writeable = False


def compute_mask_bounds(mask):
    rows, columns = np.nonzero(mask)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def test_draws_outline_on_box_and_caption_above():
    annotated_image = draw_boxes(BLACK_IMAGE, [[20, 40, 120, 90]], [1], ["car", "bus"])
    assert compute_mask_bounds(annotated_image[40:].any(axis=2)) == (20, 0, 120, 50)
    assert tuple(annotated_image[89, 60]) == get_class_colour(1)
    assert not annotated_image[43:87, 23:117].any()
    assert annotated_image[:40].any()


def test_twenty_classes_have_distinct_colours():
    assert len({get_class_colour(label) for label in range(20)}) == 20


def test_scores_appear_in_the_caption():
    low_score_image, high_score_image = (
        draw_boxes(BLACK_IMAGE, [[20, 40, 120, 90]], [0], ["car"], [score])
        for score in (0.31, 0.97)
    )
    assert not np.array_equal(low_score_image, high_score_image)


@pytest.mark.parametrize("names", [("жук", "дом"), ("λεω", "πφψ")], ids=["Cyrillic", "Greek"])
def test_non_latin_captions_render_distinct_glyphs(names):
    first, second = (draw_boxes(BLACK_IMAGE, [[20, 40, 120, 90]], [0], [name]) for name in names)
    assert not np.array_equal(first, second)


def test_caption_size_scales_with_image_size():
    annotated_image = draw_boxes(
        np.zeros((1000, 1600, 3), np.uint8), [[200, 400, 900, 900]], [0], ["car"]
    )
    assert 400 - compute_mask_bounds(annotated_image.any(axis=2))[1] >= 24


def test_empty_boxes_leave_image_unchanged():
    assert np.array_equal(draw_boxes(BLACK_IMAGE, [], [], ["car"], []), BLACK_IMAGE)


@given(
    size=st.tuples(st.integers(1, 50), st.integers(1, 50)),
    box=st.lists(st.floats(-20, 70) | st.floats(), min_size=4, max_size=4),
    name=st.text(max_size=8),
)
def test_draws_arbitrary_box_and_name_without_mutating_input(size, box, name):
    image = np.zeros((*size, 3), np.uint8)
    assert draw_boxes(image, [box], [0], [name], [0.5]).shape == image.shape
    assert not image.any()


def test_contact_sheet_preserves_order_and_aspect_ratios():
    sizes_by_colour = {(255, 0, 0): (50, 200), (0, 255, 0): (1, 1), (0, 0, 255): (3000, 30)}
    tiles = [
        ("long " * 40, np.full((*size_hw, 3), colour, np.uint8))
        for colour, size_hw in sizes_by_colour.items()
    ]
    sheet = np.asarray(build_contact_sheet(tiles, column_count=2, tile_width=100))
    red, green, blue = (
        compute_mask_bounds((sheet == colour).all(axis=2)) for colour in sizes_by_colour
    )
    sizes = [(x2 - x1, y2 - y1) for x1, y1, x2, y2 in (red, green, blue)]
    assert sizes == [(100, 25), (100, 100), (2, 200)]
    assert red[2] < green[0]
    assert green[3] < blue[1]
    assert (sheet[: red[1], red[0] : red[2]] < 128).any(), "the caption is missing"
    assert (sheet[:, red[2] + 1 : green[0] - 1] == 255).all(), "the caption overflows its tile"


def test_contact_sheet_rejects_empty_tile_list():
    with pytest.raises(InputError, match="at least one image"):
        build_contact_sheet([], column_count=3)


@pytest.mark.parametrize(
    ("name", "image_format"), [("a.png", "PNG"), ("a.JPG", "JPEG"), ("a.tif", "TIFF")]
)
def test_suffix_selects_image_format(tmp_path, name, image_format):
    save_image(BLACK_IMAGE, tmp_path / "new" / name)
    assert [path.name for path in (tmp_path / "new").iterdir()] == [name]
    with PIL.Image.open(tmp_path / "new" / name) as saved:
        assert (saved.format, saved.size) == (image_format, (160, 100))


@pytest.mark.parametrize("name", ["sheet.svg", "sheet"])
def test_rejects_unknown_suffix(tmp_path, name):
    with pytest.raises(InputError, match=r"\.png"):
        save_image(BLACK_IMAGE, tmp_path / name)


def test_failed_save_preserves_existing_file(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(b"old")
    with pytest.raises(OSError, match="RGBA"):
        save_image(PIL.Image.new("RGBA", (4, 4)), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
