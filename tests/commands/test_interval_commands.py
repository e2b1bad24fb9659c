import csv
import json

from test_experiment_commands import copy_run_with_settings, serialize_with_shifted_bias


def test_eval_reports_intervals_for_run_unless_disabled(cli, run):
    evaluation = cli("eval", "--json").json
    assert evaluation["intervals"]["resamples"] == 1000
    dusk, value = evaluation["intervals"]["domains"]["dusk"], evaluation["domains"]["dusk"]["d-ece"]
    low, high = dusk["d-ece"]
    assert low < value < high
    assert dusk["per_class"]["red"]["d-ece"] != dusk["d-ece"]
    row = f"{100 * value:.1f} [{100 * low:.1f}, {100 * high:.1f}]"
    assert row in " ".join(cli("eval").stdout.split())
    assert cli("eval", "--bootstrap", 0, "--json").json == evaluation | {"intervals": None}
    for resample_count in (-1, 1):
        result = cli("eval", "--bootstrap", resample_count)
        assert (result.exit_code, "such as 1000" in result.stderr) == (2, True)


def test_results_file_has_intervals_only_with_bootstrap_option(cli, squares, tmp_path):
    boxes = json.loads(squares["val"].read_text())["annotations"]
    (tmp_path / "detections.json").write_text(
        json.dumps([box | {"score": 0.9} for box in boxes[::3]])
    )
    command = ["eval", "--truth", squares["val"], "--detections", "detections.json", "--json"]
    assert cli(*command).json["intervals"] is None
    low, high = cli(*command, "--bootstrap", 200).json["intervals"]["domains"]["all"]["map50"]
    assert low < 1 / 3 < high


def test_compare_gives_paired_differences_in_each_format(cli, run):
    runs = [
        run,
        copy_run_with_settings(run, "twin", kl_weight=7.0),
        copy_run_with_settings(run, "bolder", kl_weight=8.0),
    ]
    (runs[2] / "model.safetensors").write_bytes(serialize_with_shifted_bias(run))
    baseline_row, identical_row, shifted_row = cli("compare", *runs, "--json").json["rows"]
    assert baseline_row["differences"] is None
    assert identical_row["differences"]["dusk"]["d-ece"] == {"difference": 0, "interval": [0, 0]}
    difference, (low, high) = shifted_row["differences"]["val"]["d-ece"].values()
    means = [row["domains"]["val"]["d-ece"]["mean"] for row in (shifted_row, baseline_row)]
    assert low < difference == means[0] - means[1] < high

    assert (
        f"{100 * difference:+.1f} [{100 * low:+.1f}, {100 * high:+.1f}]"
        in cli("compare", *runs).stdout
    )
    csv_record = list(csv.DictReader(cli("compare", *runs, "--format", "csv").stdout.splitlines()))[
        9
    ]
    assert [float(csv_record[f"difference{suffix}"]) for suffix in ("", "_low", "_high")] == [
        difference,
        low,
        high,
    ]
    row_without_intervals = cli("compare", *runs, "--bootstrap", 0, "--json").json["rows"][2]
    assert row_without_intervals["differences"]["val"]["d-ece"] == {
        "difference": difference,
        "interval": None,
    }
