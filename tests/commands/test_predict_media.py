"""`predict` on unusual videos, and reading a directory that contains its outputs."""

import json
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import yaml
from video_files import write_stream_frames, write_video

from divalign_cli import load, predict, read_image
from divalign_cli.datasets import list_split_names, load_dataset
from divalign_cli.engine.inference.input_files import find_prediction_inputs
from divalign_cli.errors import InputError


@pytest.fixture
def image(squares):
    return read_image(squares["val"].with_name("0.png"))


@pytest.fixture
def photo_directory(image, tmp_path):
    (directory := tmp_path / "photos").mkdir()
    PIL.Image.fromarray(image).save(directory / "a.png")
    return directory


def test_unsupported_colour_matrix_skips_only_its_frames(run, image, cli):
    unsupported_path = write_video("clips/ictcp.h264", [image] * 2, colorspace=14)
    supported_path = write_video("clips/plain.h264", [image] * 3, colorspace=6)
    content = supported_path.read_bytes() + unsupported_path.read_bytes()
    Path("clips/joined.h264").write_bytes(content)
    result = predict("clips", run, out="output")
    assert result.frames == 6
    assert [Path(message.split(": ")[0]).name for message in result.skipped] == [
        "ictcp.h264",
        "joined.h264",
    ]


def test_detects_in_every_stream_and_animation_frame(run, image, photo_directory):
    write_stream_frames(photo_directory / "b.mov", [[0 * image], [image]], "rgb24", "png")
    PIL.Image.fromarray(0 * image).save(
        photo_directory / "c.gif", append_images=[PIL.Image.fromarray(image)], duration=500
    )
    result = predict(photo_directory, run, out=photo_directory / "output", labels="coco")
    assert (result.images, result.frames) == (1, 4)
    records = json.loads(result.results.read_text())
    assert {
        (record["image_id"], record.get("stream"), record.get("time")) for record in records
    } >= {
        (3, 1, 0),
        (5, None, 0.5),
    }
    assert (result.labels / "images/b-stream1-000000.jpg").is_file()
    (frame,) = load(run).stream(photo_directory / "b.mov", stream_index=1)
    np.testing.assert_array_equal(frame.image, image)


def test_records_have_size_of_their_frame(run, image, cli):
    parts = [
        write_video("part.ts", [frame]).read_bytes()
        for frame in (image, image.repeat(2, 0).repeat(2, 1))
    ]
    Path("joined.ts").write_bytes(b"".join(parts))
    records = cli("predict", "joined.ts", "--run", run, "--json").json
    sizes = {(record["frame"], record["width"], record["height"]) for record in records}
    assert sizes == {(0, 96, 64), (1, 192, 128)}


def test_video_uses_value_range_of_run(run, tmp_path):
    values = np.linspace(7000, 8000, 64 * 96).reshape(64, 96).astype(np.uint16)
    path = write_stream_frames(tmp_path / "a.mkv", [[values]], "gray16le")
    model = load(run)
    model.predictor.input_settings.value_range[:] = [7000, 8000]
    (frame,) = model.stream(path)
    assert (frame.image.min(), frame.image.max()) == (0, 255)


@pytest.mark.parametrize(
    ("format_name", "label_name"),
    [
        ("yolo", "labels/train/a.txt"),
        ("coco", "annotations.json"),
        ("cvat", "annotations.xml"),
        ("label-studio", "tasks.json"),
    ],
)
def test_outputs_are_read_only_if_named_or_corrected(run, photo_directory, format_name, label_name):
    result = predict(photo_directory, run, out=photo_directory / "output", labels=format_name)
    assert load_dataset(photo_directory, "unlabelled").file_names.tolist() == ["a.png"]
    assert len(load_dataset(result.drawn, "unlabelled")) == 1
    assert len(load_dataset(result.labels, "train")) == 1
    assert list_split_names(result.labels) in (["train"], ["all"])
    with pytest.raises(InputError):
        load_dataset(result.results.parent, "train")

    label_path = result.labels / label_name
    label_path.write_text(label_path.read_text() + "\n")
    assert len(load_dataset(result.results.parent, "train").labels) == result.detections
    assert len(find_prediction_inputs([photo_directory], ["red"]).images) == 1
    assert load_dataset(photo_directory, "unlabelled").file_names.tolist() == ["a.png"]


def test_annotation_file_finds_images_of_uncorrected_output(run, photo_directory, tmp_path):
    labels = predict(photo_directory, run, out=tmp_path / "work/output", labels="coco").labels
    export_path = shutil.copy(labels / "annotations.json", tmp_path / "work/export.json")
    assert load_dataset(export_path, "train").get_image_path(0).samefile(labels / "images/a.png")


def test_yolo_config_has_keys_that_ultralytics_requires(run, photo_directory, tmp_path):
    labels = predict(photo_directory, run, out=tmp_path / "output", labels="yolo").labels
    config = yaml.safe_load((labels / "data.yaml").read_text())
    assert [(labels / config[key] / "a.png").is_file() for key in ("train", "val")] == [True, True]


@pytest.mark.parametrize("name", ["annotations.json", "annotations/instances_default.json"])
def test_either_coco_file_can_be_corrected(run, photo_directory, tmp_path, name):
    labels = predict(photo_directory, run, out=tmp_path / "output", labels="coco").labels
    document = json.loads((labels / name).read_text())
    document["annotations"] = [document["annotations"][0] | {"bbox": [1, 2, 3, 4]}]
    (labels / name).write_text(json.dumps(document))
    assert load_dataset(labels, "train").boxes_xyxy.tolist() == [[1, 2, 4, 6]]
