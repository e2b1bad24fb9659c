import os
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from divalign_cli.errors import InputError
from divalign_cli.settings import load_settings, preset_names, to_toml


@pytest.mark.parametrize("name", preset_names())
def test_preset_round_trips_through_toml(name, tmp_path):
    settings = load_settings(name)
    assert settings.description
    (tmp_path / "saved.toml").write_text(to_toml(settings))
    assert load_settings(tmp_path / "saved.toml") == settings


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("train.steps", "1_000", 1000),
        ("train.lr", "1e-3", 0.001),
        ("train.lr", ".5", 0.5),
        ("train.lr", "1", 1.0),
        ("model.pretrained", "False", False),
        ("model.backbone", "resnet18.tv_in1k", "resnet18.tv_in1k"),
        ("model.strides", "16,32", [16, 32]),
        ("model.strides", "[16, 32]", [16, 32]),
        ("views.corruptions", "noise, fog", ["noise", "fog"]),
        ("views.corruptions", '["fourier"]', ["fourier"]),
        ("data.drop", "1,true", ["1", "true"]),
        ("description", "2024", "2024"),
        ("train.schedule", '"drops"', "drops"),
    ],
)
def test_parses_command_line_values(key, text, expected):
    actual = load_settings("demo", {key: text})
    for name in key.split("."):
        actual = getattr(actual, name)
    assert actual == expected


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("train.step", "5", 'Did you mean "train.steps"'),
        ("trian.steps", "5", 'Did you mean "train.steps"'),
        ("steps", "5", 'Did you mean "train.steps"'),
        ("lr", "5", '"train.lr"'),
        ("method", "divaling", 'Did you mean "divalign"'),
        ("model.detector", "faster_rcnn", 'Did you mean "faster-rcnn"'),
        ("views.corruptions", "gausian_noise", 'Did you mean "gaussian_noise"'),
        ("eval.metrics", "dece", 'Did you mean "d-ece"'),
        ("train.steps", "0", "train.steps cannot be 0"),
        ("train.steps", "1.5", "valid integer"),
        ("train.steps", "true", "valid integer"),
        ("train.lr", "nan", "finite"),
        ("train.lr", "0,001", "valid number"),
        ("views.severities", "6", "1, 2, 3, 4 or 5"),
        ("model.strides", "8,32", "twice the one before"),
        ("train", "5", "train cannot be"),
        ("train.steps.more", "5", "train.steps cannot be"),
        ("data.test.val", "x.json", "another name"),
    ],
)
def test_reports_invalid_key_or_value(key, text, message):
    with pytest.raises(InputError, match=message):
        load_settings("demo", {key: text})


def test_reports_all_errors_together():
    with pytest.raises(InputError, match=r"(?s)(?=.*train\.lr)(?=.*input\.flip)"):
        load_settings("demo", {"train.lr": "-1", "input.flip": "maybe"})


def test_inherited_paths_are_relative_to_each_preset_file(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/a.toml").write_bytes(
        b'\xef\xbb\xbfbase = "small-rcnn"\r\n[data]\r\ntrain = "t.json"\r\n[train]\r\nsteps = 7\r\n'
    )
    (tmp_path / "b.toml").write_text('base = "sub/a.toml"\ntrain.lr = 0.5\ndata.val = "v.json"')
    settings = load_settings(tmp_path / "b.toml")
    assert (settings.model.detector, settings.train.steps) == ("faster-rcnn", 7)
    assert settings.train.lr == 0.5
    assert settings.data.train == str(tmp_path / "sub/t.json")
    assert settings.data.val == str(tmp_path / "v.json")


def test_overriding_data_train_discards_inherited_data_settings():
    data = load_settings("urban-fcos", {"data.train": "mine.json", "data.test.v1.2": "t.json"}).data
    assert (data.benchmark, data.val, list(data.test)) == (None, None, ["v1.2"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('base = "p.toml"', "inherits from itself"),
        ("steps = = 3", "line 1"),
        ('base = "dmo"', '"demo"'),
    ],
)
def test_rejects_invalid_preset_file(text, message, tmp_path):
    (tmp_path / "p.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_settings(tmp_path / "p.toml")


def test_presets_command_lists_and_prints_presets(cli):
    assert all(name in cli("presets").stdout for name in preset_names())
    assert tomllib.loads(cli("presets", "demo", "--set", "seed=4").stdout)["seed"] == 4


def test_settings_page_is_up_to_date():
    docs_directory = Path(__file__).parents[1] / "docs"
    page = runpy.run_path(str(docs_directory / "settings_page.py"))["render_page"]()
    assert page == (docs_directory / "settings.md").read_text(encoding="utf-8"), "run `make docs`"


def test_assigning_data_test_replaces_all_domains():
    assert list(load_settings("urban-fcos", {"data.test": '{a="a.json"}'}).data.test) == ["a"]


def test_printed_preset_is_utf8_in_any_locale():
    command = [sys.executable, "-m", "divalign_cli", "presets", "--set", "description=도로"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert tomllib.loads(output.decode())["description"] == "도로"
