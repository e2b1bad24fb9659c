import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from divalign_cli.cli.app import main

# No network and no cached weights. The hub's client reads these once, when it is imported.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(Path(__file__).with_name("no-weights")))
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _isolate_user_directories(tmp_path_factory):
    """Prevent tests from using the user's cache and data directories."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DIVALIGN_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("DIVALIGN_DATA", raising=False)
        yield


@pytest.fixture(scope="session")
def shared_data():
    """Return the directory of real samples, which are not redistributable, beside the checkout."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the real samples in ../shared/data are not part of the repository")
    return directory


@dataclass
class CliResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.exit_code == 0, self.stderr
        return json.loads(self.stdout)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Return a function that runs `divalign` in this process, in an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["divalign", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CliResult(exit_info.value.code or 0, *capsys.readouterr())

    return run_cli
