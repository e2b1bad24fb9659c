"""Properties that hold in every format."""

import re
from contextlib import suppress

import pytest
from annotation_writers import (
    BUS,
    CAR,
    HEIGHT,
    VISDRONE_CLASSES,
    WIDTH,
    WRITERS,
    Scene,
    get_boxes_by_image,
    load_splits,
    write_dataset,
    write_file,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from divalign_cli.datasets import ReadOptions, load_dataset, parsing, write_coco
from divalign_cli.errors import InputError

parametrize_formats = pytest.mark.parametrize("format", WRITERS)


@st.composite
def generate_box(draw):
    x1, y1 = draw(st.integers(0, 4 * WIDTH - 12)), draw(st.integers(0, 4 * HEIGHT - 12))
    x2, y2 = draw(st.integers(x1 + 12, 4 * WIDTH)), draw(st.integers(y1 + 12, 4 * HEIGHT))
    name = draw(st.sampled_from(["car", "no", "R&D", "[bold]", "велосипед", "猫"]))
    return name, x1 / 4, y1 / 4, x2 / 4, y2 / 4


@parametrize_formats
@settings(max_examples=12)
@given(
    first_boxes=st.lists(generate_box(), min_size=1, max_size=4, unique=True),
    second_boxes=st.lists(generate_box(), max_size=4, unique=True),
)
def test_boxes_round_trip(format, first_boxes, second_boxes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    if format == "visdrone":  # VisDrone has a fixed class list
        first_boxes, second_boxes = (
            [(name, *box[1:]) for name, box in zip(VISDRONE_CLASSES, drawn_boxes, strict=False)]
            for drawn_boxes in (first_boxes, second_boxes)
        )
    write_dataset(format, directory, [Scene("a.jpg", first_boxes), Scene("b.jpg", second_boxes)])
    dataset = load_dataset(directory, "train")
    write_coco(dataset, directory / "out/all.json")
    for loaded_dataset in (dataset, load_dataset(directory / "out/all.json", "train")):
        assert get_boxes_by_image(loaded_dataset) == {"a.jpg": first_boxes, "b.jpg": second_boxes}


REPLACEMENT_TOKENS = st.sampled_from(
    [
        b"",
        b"\0",
        b"\xff",
        b"-",
        b"1e999",
        b"NaN",
        b"null",
        b"[]",
        b"{}",
        b'"',
        b"<",
        b",",
        b"\n",
        b"9" * 400,
    ]
)


@parametrize_formats
@given(
    edits=st.lists(
        st.tuples(st.floats(0, 1), st.integers(0, 3), REPLACEMENT_TOKENS), min_size=1, max_size=3
    ),
    skip_bad=st.booleans(),
)
def test_corrupt_file_raises_only_input_error(format, edits, skip_bad, tmp_path_factory):
    directory = tmp_path_factory.mktemp("damaged")
    path = write_dataset(format, directory, [Scene(), Scene("b.jpg")])[0]
    tokens = re.findall(rb"[\w.]+|\s+|.", path.read_bytes())
    for relative_position, length, replacement in edits:
        start = int(relative_position * len(tokens))
        tokens[start : start + length] = [replacement]
    path.write_bytes(b"".join(tokens))
    with suppress(InputError):
        for dataset in load_splits(directory, ReadOptions(skip_bad=skip_bad)).values():
            assert (dataset.boxes_xyxy[:, 2:] > dataset.boxes_xyxy[:, :2]).all()
            assert ((dataset.boxes_xyxy >= 0) & (dataset.boxes_xyxy <= WIDTH)).all()


TEXT_VARIANTS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank-lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "trailing-spaces": lambda text: text.replace("\n", " \t\n"),
    "capitals": str.upper,
}


@parametrize_formats
@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_whitespace_bom_and_case_variants_parse_identically(format, variant, tmp_path):
    (path,) = write_dataset(format, tmp_path)
    write_file(path, TEXT_VARIANTS[variant](path.read_text()))
    actual_boxes = get_boxes_by_image(load_dataset(tmp_path, "train"))["a.jpg"]
    assert [(name.lower(), *corners) for name, *corners in actual_boxes] == [CAR, BUS]


@pytest.mark.parametrize("format", ["voc", "yolo", "kitti", "cvat", "dota"])
def test_decimal_commas(format, tmp_path):
    scene = Scene(boxes=[("car", 8.25, 10.5, 40.75, 30.5)])
    (path,) = write_dataset(format, tmp_path, [scene])
    write_file(path, re.sub(r"(?<=\d)\.(?=\d)", ",", path.read_text()))
    assert get_boxes_by_image(load_dataset(tmp_path, "train")) == {"a.jpg": scene.boxes}


@pytest.mark.parametrize("format", ["yolo", "kitti", "dota"])
@pytest.mark.parametrize("separator", ["\t", ",", ", ", ";"])
def test_accepts_other_delimiters_and_title_line(format, separator, tmp_path):
    (path,) = write_dataset(format, tmp_path)
    write_file(path, "My labels\n" + path.read_text().replace(" ", separator))
    assert get_boxes_by_image(load_dataset(tmp_path, "train")) == {"a.jpg": [CAR, BUS]}


@pytest.mark.parametrize("format", ["yolo", "kitti", "csv", "imagefolder", "visdrone", "dota"])
def test_rejects_non_utf8_text_and_suggests_fix(format, tmp_path):
    (path,) = write_dataset(format, tmp_path)
    write_file(path, path.read_text().encode("utf-16"))
    with pytest.raises(InputError, match=rf"{path.name}.*Save it as UTF-8"):
        load_dataset(tmp_path, "train")


@parametrize_formats
def test_rejects_file_over_size_limit_before_reading(format, tmp_path):
    (path,) = write_dataset(format, tmp_path)
    with path.open("ab") as file:
        file.truncate(parsing.MAX_FILE_BYTES + 1)  # a sparse file, which uses no disk space
    with pytest.raises(InputError, match=rf"{path.name}: over the limit"):
        load_dataset(tmp_path, "train")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '{"images": [{"id": 1, "x": ' + "[" * 200_000, "nested"),
        ("a.xml", "<annotation>" + "<a>" * 5000 + "</a>" * 5000 + "</annotation>", "nested"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>', "entities"),
        ("a.yaml", "names: " + "[" * 800, "nested"),
    ],
    ids=["json", "xml", "entities", "yaml"],
)
def test_rejects_deep_nesting_and_xml_entities(name, text, cause, tmp_path):
    write_file(tmp_path / "a.jpg")
    with pytest.raises(InputError, match=rf"{name}: .*{cause}"):
        load_dataset(write_file(tmp_path / name, text), "train")
