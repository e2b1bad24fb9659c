import csv
import json
import re
import shutil
from pathlib import Path

import pytest

from divalign_cli import compare
from divalign_cli.reports.comparison import Comparison, ComparisonRow
from divalign_cli.runs import Run
from divalign_cli.runs.scores import read_stored_scores
from divalign_cli.runtime.consoles import stdout_console

STORED_SCORE_PATHS = sorted((Path(__file__).parents[1] / "stored").glob("*/scores.json"))


def copy_without_data(run, squares, name):
    """Copy `run` with another learning rate, and with data paths that do not exist."""
    copied_run = shutil.copytree(run, run.with_name(name))
    text = (run / "settings.toml").read_text().replace(str(squares["val"].parents[1]), "/missing")
    (copied_run / "settings.toml").write_text(re.sub(r"(?m)^lr = .*", "lr = 0.123", text))
    return copied_run


@pytest.mark.parametrize("path", STORED_SCORE_PATHS, ids=lambda path: path.parent.name)
def test_released_scores_round_trip(path):
    for name, expected_fields in json.loads(path.read_text())["domains"].items():
        del expected_fields["trained_on"]
        assert read_stored_scores(Run(path.parent))[name].to_json() == expected_fields


def test_report_shows_stored_metrics_without_data(cli, run, squares):
    copied_run = copy_without_data(run, squares, "archived")
    result = cli("report", copied_run)
    assert (result.exit_code, "scores.json" in result.stderr) == (0, True)
    html = (copied_run / "report.html").read_text(encoding="utf-8")
    for fields in json.loads((run / "scores.json").read_text())["domains"].values():
        assert f"<td>{100 * fields['d-ece']:.1f} <small>" in html
    assert {"metrics", "as-deployed", "thresholds", "training"} <= set(
        re.findall(r'<section id="(.*?)"', html)
    )
    assert "could not be read" in html
    assert cli("report", copied_run, "--drop", "red").exit_code == 2
    assert cli("report", run, "--device", "abacus").exit_code == 2


def test_compare_uses_stored_metrics_only_where_they_apply(cli, run, squares):
    copied_run = copy_without_data(run, squares, "archived")
    comparison = cli("compare", run, copied_run, "--json").json
    evaluated_row, stored_row = comparison["rows"]
    assert stored_row["domains"] == evaluated_row["domains"]
    assert (comparison["stored"], comparison["resamples"]) == ([str(copied_run)], 0)

    document = json.loads((copied_run / "scores.json").read_text())
    document["domains"]["val"]["calibrator"] = "platt"
    (copied_run / "scores.json").write_text(json.dumps(document))
    for options in (["--metric", "lrp"], ["--iou", 0.7], ["--raw"]):
        result = cli("compare", copied_run, *options)
        assert (result.exit_code, "has only map50, d-ece" in result.stderr) == (2, True)

    document["domains"]["val"]["per_class"]["red"]["objects"] += 1
    (copied_run / "scores.json").write_text(json.dumps(document))
    assert "different data in two runs" in cli("compare", run, copied_run).stderr


def test_compare_command_names_runs_and_fits_terminal(cli, run, squares, monkeypatch):
    monkeypatch.setattr(stdout_console, "_width", 60)
    copy_without_data(run, squares, "archived")
    lines = cli("compare").stdout.splitlines()
    assert max(map(len, lines)) <= 60
    assert {"squares", "archived"} <= {line.split()[1] for line in lines if line.startswith("| ")}
    records = csv.DictReader(cli("compare", "--format", "csv").stdout.splitlines())
    assert {Path(record["runs"]).name for record in records} == {"squares", "archived"}


def test_long_names_and_many_settings_move_to_the_legend(run):
    scores = compare([run]).rows[0].scores_per_run
    rows = [
        ComparisonRow({f"key{index}": name for index in range(20)}, [Path(name * 70)], scores)
        for name in "ab"
    ]
    text = Comparison(rows).to_markdown(per_class=True, max_width=80)
    assert max(map(len, text.splitlines())) <= 80
    assert all(part in text for part in ("| (2) |", f"(2) {'b' * 70}:", "key19=b", "dusk D-ECE"))
