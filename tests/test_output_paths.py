from pathlib import Path

import pytest

from divalign_cli import InputError
from divalign_cli.runtime.output_paths import check_output_directory, check_output_file


@pytest.fixture(autouse=True)
def _create_existing_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("directory.png").mkdir()
    for name in ("input", "replaceable", "unrelated"):
        Path(f"{name}.png").write_text(name)
    Path("link.png").symlink_to("input.png")
    Path("dangling").symlink_to("missing")


def check_png_output(name):
    check_output_file(
        Path(name),
        [".png"],
        input_paths=["missing.png", "input.png"],
        is_replaceable=lambda path: path.read_text() == "replaceable",
        file_description="a sheet",
    )


@pytest.mark.parametrize("name", ["new/a.png", "A.PNG", "replaceable.png"])
def test_accepts_new_or_replaceable_file(name):
    check_png_output(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("directory.png", "is a directory"),
        ("a.txt", r"End the name with \.png"),
        ("input.png", "one of the inputs"),
        ("link.png", "one of the inputs"),
        ("unrelated.png", "is not a sheet"),
    ],
)
def test_rejects_invalid_output_file(name, message):
    with pytest.raises(InputError, match=message):
        check_png_output(name)


def test_output_directory_rejects_only_conflicting_paths():
    check_output_directory(Path(), [Path("new.json")])
    with pytest.raises(InputError, match="dangling exists, and predict overwrites nothing"):
        check_output_directory(Path(), [Path("new.json"), Path("dangling")], "predict")
    with pytest.raises(InputError, match="is a file"):
        check_output_directory(Path("replaceable.png"))
