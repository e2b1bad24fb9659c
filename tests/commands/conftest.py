import shutil

import pytest
from playwright.sync_api import sync_playwright
from tiny import TINY_OVERRIDES, write_squares_dataset

from divalign_cli import train


@pytest.fixture(scope="session")
def squares(tmp_path_factory):
    """COCO files by name. `dusk` is darker and larger, and spells its classes in capitals."""
    directory = tmp_path_factory.mktemp("squares")
    return {
        "train": write_squares_dataset(directory / "a", 48),
        "val": write_squares_dataset(directory / "b", 24, seed=1),
        "dusk": write_squares_dataset(directory / "c", 12, 2, ("RED", "BLUE"), 0.8, (128, 192)),
    }


@pytest.fixture(scope="session")
def _trained_run(squares, tmp_path_factory):
    return train(
        "small-fcos",
        train=squares["train"],
        val=squares["val"],
        test={"dusk": squares["dusk"]},
        overrides=TINY_OVERRIDES
        | {"train.steps": 95, "train.batch_size": 4, "train.val_every": 50},
        out=tmp_path_factory.mktemp("trained"),
    ).run


@pytest.fixture
def run(_trained_run, tmp_path):
    """A copy of a finished run, in `runs/` of the `cli` fixture's working directory."""
    return shutil.copytree(_trained_run, tmp_path / "runs" / "squares")


@pytest.fixture(scope="module")
def browser():
    executable_path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if executable_path is None:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path)
