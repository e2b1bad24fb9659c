"""The cases in ../shared/data/reported, whose README explains the keys of `expected.json`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import yaml
from annotation_writers import get_boxes_by_image
from tiny import TINY_OVERRIDES, format_set_options

from divalign_cli.cli.app import main
from divalign_cli.datasets import load_dataset, read_image

CASES_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "data" / "reported"
CASE_NAMES = sorted(path.parent.name for path in CASES_DIRECTORY.glob("*/expected.json"))
REQUIRED_MESSAGE_KEYS = (
    "warned_naming",
    "notice_containing",
    "message_containing",
    "refused_naming",
    "warned_or_refused_naming",
)


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory):
    """A tiny run with the demo's classes. No case depends on its accuracy."""
    directory = tmp_path_factory.mktemp("demo")
    options = format_set_options(TINY_OVERRIDES)
    arguments = ["train", "--preset", "demo", *options, "--out", directory / "run"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr("sys.argv", ["divalign", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
    assert not exit_info.value.code
    return directory / "run"


@pytest.mark.parametrize("name", CASE_NAMES)
def test_reported_case_matches_expected_result(name, request, cli, tmp_path, monkeypatch):
    expected = json.loads((CASES_DIRECTORY / name / "expected.json").read_text())
    command, run = expected.get("command", ["prepare-data", "input"]), tmp_path / "run"
    output_directory = tmp_path / "output"
    if "RUN" in command and "setup_command" not in expected:
        run = request.getfixturevalue("demo_run")
    monkeypatch.chdir(CASES_DIRECTORY / name)
    if "setup_command" in expected:
        assert cli(*expected["setup_command"], "--out", run).exit_code == 0
    result = cli(
        *(run if argument == "RUN" else argument for argument in command),
        *(["--json"] if command[0] == "eval" else ["--out", output_directory]),
    )

    message = " ".join(result.stderr.split())
    for key in REQUIRED_MESSAGE_KEYS:
        assert expected.get(key, "") in message
    for text in expected.get("message_without", ()):
        assert text not in message
    if "refused_naming" in expected:
        assert result.exit_code == 2
    elif result.exit_code and "or_refused_naming" in expected:
        assert (result.exit_code, expected["or_refused_naming"] in message) == (2, True)
    elif "warned_or_refused_naming" not in expected:  # a warning never replaces a stated result
        assert result.exit_code == 0, message
        if "map50" in expected:
            assert result.json["domains"]["all"]["map50"] == expected["map50"]
        if "known_class_count" in expected:
            assert re.search(rf"\b{expected['known_class_count']} of\b", message), message
        assert_output_files_match(expected, output_directory)


def assert_output_files_match(expected, output_directory):
    if "boxes_xyxy" in expected:
        boxes_by_image = get_boxes_by_image(load_dataset(output_directory, "train"))
        boxes = [[name, corners] for rows in boxes_by_image.values() for name, *corners in rows]
        assert (len(boxes_by_image), boxes) == (expected["images"], expected["boxes_xyxy"])
    if "min_detection_count" in expected:
        records = json.loads((output_directory / "detections.json").read_text())
        assert len(records) >= expected["min_detection_count"]
    if "yaml_keys" in expected:
        (config_path,) = output_directory.rglob("data.yaml")
        assert set(expected["yaml_keys"]) <= yaml.safe_load(config_path.read_text()).keys()
    if "frame_count" not in expected:
        return
    image_paths = sorted((output_directory / "labels" / "images").iterdir())
    assert len(image_paths) == expected["frame_count"]
    image = read_image(image_paths[0]).astype(int)
    if "aspect_ratio" in expected:
        assert image.shape[1] / image.shape[0] == pytest.approx(expected["aspect_ratio"], rel=0.02)
    if contrast := expected.get("min_contrast"):
        levels = [image[y, x].mean() for x, y in contrast["points_xy"]]
        assert np.ptp(levels) >= contrast["gray_levels"]
    for x, y, rgb in expected.get("pixels_rgb", ()):
        assert image[y, x].tolist() == pytest.approx(rgb, abs=30)
