"""The built package, installed into a temporary directory and run outside the checkout.

The installs reuse this environment's dependencies, so a third test checks that all are declared.
"""

import ast
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from divalign_cli import preset_names

ROOT = Path(__file__).parents[1]
ALL_COMMANDS_SCRIPT = """
import sys
from importlib.metadata import distribution
from pathlib import Path

for extra in ("imagecorruptions", "tensorboard"):
    sys.modules[extra] = None
(entry_point,) = distribution("divalign").entry_points
main = entry_point.load()
from divalign_cli.cli import app
assert app.__file__.startswith(sys.argv[1]), app.__file__
short_training = "--preset demo --set train.steps=25"
lines = [
    f"train {short_training}", "presets",
    "prepare-data data/demo/val.json --out prepared", "augment-preview",
    "eval", "calibrate", "reliability-plot r.png", "report", "predict data/demo/fog/0000.jpg",
    "export --out m.onnx", "compare", "show-detections d.png",
    "show-channels data/demo/fog/0000.jpg", "audit data/demo/fog --sample 8",
    "pick data/demo/fog --count 2 --out picked",
    "distill --preset demo --set train.steps=1 --set self_train.most_images=8",
    "sweep --preset demo --set train.steps=1 --train data/demo/fog.json --vary method=diversify",
]
registered_names = {command.name for command in app.app.registered_commands}
assert {line.split()[0] for line in lines} == registered_names
for line in lines:
    sys.argv[1:] = line.split()
    try:
        main()
    except SystemExit as system_exit:
        assert not system_exit.code, line
if (memory_maps := Path("/proc/self/maps")).exists():
    assert "libGL" not in memory_maps.read_text()
"""


def run_command(*arguments, **options):
    result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def run_pip(command, *arguments):
    offline_flags = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    run_command(sys.executable, "-m", "pip", command, *offline_flags, *arguments)


def install_package(source, directory):
    """Install `source` under `directory`; return the `subprocess.run` options that use it."""
    run_pip("install", "--target", directory / "site", source)
    return {"cwd": directory, "env": os.environ | {"PYTHONPATH": str(directory / "site")}}


def test_the_wheel_runs_the_demo_and_every_command_without_libgl(tmp_path):
    run_pip("wheel", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    run_command(
        sys.executable,
        "-c",
        ALL_COMMANDS_SCRIPT,
        tmp_path / "site",
        **install_package(wheel, tmp_path),
    )


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_git_url_install_includes_entry_point_and_presets(tmp_path):
    subprocess_options = install_package(f"git+{ROOT.as_uri()}", tmp_path)
    assert (
        sorted(path.stem for path in tmp_path.glob("site/divalign_cli/presets/*")) == preset_names()
    )
    assert "dinov2" in run_command(
        tmp_path / "site/bin/divalign", "presets", "robust", **subprocess_options
    )


def test_every_import_is_a_declared_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [names for extra, names in project["optional-dependencies"].items() if extra != "dev"]
    declared_distributions = {
        re.match(r"[\w-]+", name)[0]
        for names in (project["dependencies"], *extras)
        for name in names
    }
    imported_modules = set()
    for path in ROOT.glob("divalign_cli/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported_modules |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported_modules.add(node.module.split(".")[0])
    distributions_by_module = packages_distributions()
    for name in imported_modules - sys.stdlib_module_names - {"divalign_cli", "pydantic_core"}:
        assert declared_distributions & {
            distribution.lower().replace("_", "-") for distribution in distributions_by_module[name]
        }, name
