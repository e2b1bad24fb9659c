import errno
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import PIL.Image
import pytest

from divalign_cli.errors import InputError
from divalign_cli.runtime.output_journal import OutputJournal

KILLED_WRITER_PROGRAM = """
import os, sys
from pathlib import Path
from divalign_cli.runtime.output_journal import OutputJournal

journal = OutputJournal(Path("out"), sys.argv[1])
with journal.start_writing():
    with journal.write_file(Path("out/drawn/stale.jpg")) as path:
        path.write_text("complete")
    with journal.write_file(Path("out/drawn/truncated.jpg")) as path:
        path.write_text("trunc")
        os.kill(os.getpid(), int(sys.argv[2]))
"""


@pytest.fixture
def photos(squares, tmp_path):
    (directory := tmp_path / "photos").mkdir()
    for index in range(3):
        shutil.copy(squares["dusk"].parent / f"{index}.png", directory)
    return directory


def list_entries(directory):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("*"))


@pytest.mark.parametrize(
    "command",
    [
        ["show-detections"],
        ["reliability-plot"],
        ["show-channels", "photos/1.png", "--out"],
        ["augment-preview", "--corruption", "contrast", "--severity", 1, "--out"],
        ["eval", "--corruption", "contrast", "--sample", 1, "--chart"],
    ],
    ids=lambda command: command[0],
)
def test_photograph_is_replaced_only_with_force(cli, run, photos, command):
    content = (path := photos / "0.png").read_bytes()
    result = cli(*command, path)
    assert (result.exit_code, "--force" in result.stderr, path.read_bytes()) == (2, True, content)
    assert ("not an input" in result.stderr) == (command == ["show-detections"])
    assert cli(*command, path, "--force").exit_code == 0
    assert path.read_bytes() != content
    assert cli(*command, path).exit_code == 0


def test_unsigned_plot_of_a_run_is_replaceable_but_other_images_in_it_are_not(cli, run, photos):
    for name, exit_code in [("detections.png", 0), ("photo.png", 2)]:
        shutil.copy(photos / "0.png", run / name)
        assert cli("show-detections", run / name).exit_code == exit_code


def test_predict_skips_generated_images_unless_given_their_path(cli, run, photos):
    shutil.copy(photos / "0.png", run / "robustness.png")  # unsigned
    cli("show-detections", "photos/sheet.jpg")
    assert "in 3 images" in cli("predict", ".", "--out", "out").stdout
    assert "in 3 images" in cli("predict", "out/drawn", "--no-draw").stdout
    assert "in 1 image" in cli("predict", "photos/sheet.jpg", "--no-draw").stdout


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_predict_replaces_output_of_killed_process(cli, run, photos, signal_number):
    arguments = [sys.executable, "-c", KILLED_WRITER_PROGRAM, "predict", str(signal_number.value)]
    assert subprocess.run(arguments).returncode == -signal_number
    assert Path("out/drawn/stale.jpg").exists()
    assert cli("predict", photos, "--out", "out").exit_code == 0
    assert list_entries("out") == [
        "detections.json",
        "drawn",
        *(f"drawn/{name}" for name in (".divalign-drawn", "0.jpg", "1.jpg", "2.jpg")),
    ]


@pytest.mark.parametrize(
    ("command", "failing_name"),
    [
        (["predict", "--labels", "yolo"], "1.jpg"),
        (["predict", "--labels", "yolo"], "data.yaml"),
        (["pick", "--labels", "coco"], "annotations.json"),
        (["audit"], "audit.json"),
    ],
)
def test_output_is_replaceable_after_full_disk_but_not_when_complete(
    cli, run, photos, monkeypatch, command, failing_name
):
    arguments = [*command, photos, "--out", "out"]
    with monkeypatch.context() as patch:
        fail_on_rename(patch, failing_name)
        result = cli(*arguments)
    assert (result.exit_code, "No space left" in result.stderr) == (1, True)
    assert cli(*arguments).exit_code == 0
    result = cli(*arguments)
    assert (result.exit_code, "overwrites nothing" in result.stderr) == (2, True)


def fail_on_rename(patch, name):
    """Raise ENOSPC when a file called `name` is moved into the visible output."""
    replace = Path.replace

    def replace_or_fail(path, target):
        if target.name == name and "staging" not in target.parts:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(path, target)

    patch.setattr(Path, "replace", replace_or_fail)


@pytest.mark.parametrize("name", ["annotations.json", "images/notes.txt"])
def test_edited_or_added_file_protects_interrupted_output(cli, run, photos, monkeypatch, name):
    with monkeypatch.context() as patch:
        fail_on_rename(patch, ".divalign-labels")
        assert cli("pick", photos, "--out", "out").exit_code == 1
    assert json.loads(Path("out/annotations.json").read_text())["images"]
    Path("out", name).write_text("corrected")
    entries = list_entries("out")
    result = cli("pick", photos, "--out", "out")
    assert (result.exit_code, name in result.stderr) == (2, True)
    assert (list_entries("out"), Path("out", name).read_text()) == (entries, "corrected")


def test_output_of_concurrent_writer_is_protected(cli, run, photos):
    journal = OutputJournal(Path("out"), "predict")
    with journal.start_writing():
        with journal.write_file(Path("out/drawn/first.png")) as path:
            PIL.Image.new("RGB", (1, 1)).save(path)
        result = cli("predict", photos, "--out", "out")
    assert (result.exit_code, "Another predict is writing" in result.stderr) == (2, True)
    assert list_entries("out") == ["drawn", "drawn/first.png"]


def test_file_created_during_the_command_is_not_replaced(tmp_path):
    journal, path = OutputJournal(tmp_path, "predict"), tmp_path / "detections.json"
    with (  # noqa: PT012
        pytest.raises(InputError, match="just written"),
        journal.start_writing(),
        journal.write_file(path) as temporary_path,
    ):
        temporary_path.write_text("new")
        path.write_text("foreign")
    assert (list_entries(tmp_path), path.read_text()) == (["detections.json"], "foreign")


def test_unlabelled_sources_skip_generated_images(cli, run, photos):
    cli("show-detections", "photos/sheet.jpg")
    assert cli("audit", ".", "--json").json["available"] == 3
    picked = cli("pick", ".", "--out", "out", "--json").json["picked"]
    assert picked
    assert set(picked) <= {f"photos/{index}.png" for index in range(3)}


@pytest.mark.parametrize("failing_name", [".prepared", "all-sheet.jpg"])
def test_prepare_data_runs_again_after_full_disk(cli, squares, monkeypatch, failing_name):
    arguments = ["prepare-data", squares["dusk"], "--out", "out"]
    with monkeypatch.context() as patch:
        fail_on_rename(patch, failing_name)
        assert cli(*arguments).exit_code == 1
    assert cli(*arguments).exit_code == 0


def test_calibrate_replaces_another_file_only_with_force(cli, run):
    Path("notes.json").write_text("[]")
    assert cli("calibrate", "--out", "notes.json").exit_code == 2
    assert cli("calibrate", "--out", "notes.json", "--force").exit_code == 0
