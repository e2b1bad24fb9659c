"""The package's import graph, public names and version."""

import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import grimp
import pytest

import divalign_cli

ROOT = Path(__file__).parents[1]


def test_import_graph_has_no_cycles():
    """grimp also counts the imports inside functions and under TYPE_CHECKING."""
    graph = grimp.build_graph("divalign_cli", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "divalign_cli.api.train" in imports["divalign_cli.cli.train"]
    TopologicalSorter(imports).prepare()  # raises a CycleError that lists the modules


def test_every_public_name_can_be_imported():
    assert {"train", "show_channels", "ReadOptions"} <= set(divalign_cli.__all__)
    for name in divalign_cli.__all__:
        assert getattr(divalign_cli, name).__name__ == name


def test_version_option_prints_package_version_without_importing_torch():
    script = (
        "import sys; sys.modules['torch'] = None; from divalign_cli.cli.app import main; main()"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, "--version"], capture_output=True, text=True
    )
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert (result.returncode, result.stdout) == (0, f"divalign {project['version']}\n"), (
        result.stderr
    )


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/[!_]*.py")))
def test_benchmark_module_imports(path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    assert import_module(f"benchmarks.{path.stem}").__doc__
