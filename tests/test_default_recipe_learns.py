"""The default preset, with a tiny frozen transformer, learns to detect coloured squares."""

from tiny import format_set_options, make_tiny_robust_overrides, write_squares_dataset


def test_default_preset_reaches_high_map(cli, tmp_path):
    train = write_squares_dataset(tmp_path / "train", 32)
    val = write_squares_dataset(tmp_path / "val", 16, seed=1)
    overrides = make_tiny_robust_overrides(tmp_path) | {
        "train.steps": 400,
        "train.batch_size": 4,
        "train.workers": 0,
    }
    result = cli("train", "--train", train, "--val", val, *format_set_options(overrides))
    assert result.exit_code == 0, result.stderr
    assert cli("eval", "--json").json["domains"]["val"]["map50"] > 0.85  # untrained: under 0.01
