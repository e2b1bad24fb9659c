"""Run the README's and tutorial's commands in order at a small size, and check the docs' links."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from tiny import CLASSES, format_set_options, make_tiny_robust_overrides, write_squares_dataset

ROOT = Path(__file__).parents[1]
# test_installed.py covers installation and the demo; `make test` would recurse.
SKIPPED_COMMAND_PREFIXES = ("pip install", "python3.14 -m venv", "make demo", "make test")


def write_yolo(directory, count, seed, brightness=1.0):
    coco_path = write_squares_dataset(directory / "images", count, seed, brightness=brightness)
    (directory / "labels").mkdir()
    for box in json.loads(coco_path.read_text())["annotations"]:
        x, y, w, h = box["bbox"]
        with (directory / f"labels/{box['image_id']}.txt").open("a") as file:
            print(
                box["category_id"] - 1,
                (x + w / 2) / 96,
                (y + h / 2) / 64,
                w / 96,
                h / 64,
                file=file,
            )
    coco_path.unlink()
    (directory / "data.yaml").write_text(f"train: images\nnames: [{', '.join(CLASSES)}]\n")


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_every_command_runs(cli, tmp_path, page):
    write_yolo(tmp_path / "day", 24, 0)
    write_yolo(tmp_path / "night", 8, 1, brightness=0.7)
    write_yolo(tmp_path / "truth", 8, 2, brightness=0.7)
    shutil.copytree("truth/images", "new")
    shutil.copy("new/0.png", "street.jpg")
    tiny_training_options = format_set_options(
        make_tiny_robust_overrides(tmp_path) | {"train.steps": 40}
    )
    executed_commands = []
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.S):
        if language == "python":
            exec(block, {})
            continue
        for line in block.splitlines():
            if not line.startswith(SKIPPED_COMMAND_PREFIXES):
                program, command, *options = shlex.split(line, comments=True)
                result = cli(
                    command, *options, *(tiny_training_options if command == "train" else ())
                )
                assert (program, result.exit_code) == ("divalign", 0), f"{line}\n{result.stderr}"
                executed_commands.append(command)
                if command == "pick":  # simulate label correction by copying the ground truth
                    for path in Path(options[options.index("--out") + 1]).glob("labels/*/*.txt"):
                        shutil.copy(Path("truth/labels", path.name), path)
    assert {"train", "report", "predict", "export"} <= set(executed_commands)
    assert Path("detector.onnx").is_file()
    if page == "docs/tutorial.md":
        assert executed_commands.index("audit") < executed_commands.index("pick")
        scores = json.loads(Path("runs/second/scores.json").read_text())
        assert list(scores["domains"]) == ["val", "val-picked", "night"]


def test_relative_links_resolve_to_files_and_headings():
    def list_anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.is_file(), (page, name)
            assert not anchor or anchor in list_anchors(target), (page, name, anchor)
