import csv
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
from safetensors.numpy import load_file, save
from tiny import write_squares_dataset

from divalign_cli import report

SPECIAL_CHARACTER_NAMES = ("<script>alert(1)</script>", "=1+1", "[bold]", "$x^", "_x", '$x^$ "><b>')


def open_and_validate_report(browser, path):
    """Open `path` at phone width with all `<details>` expanded, and return the page.

    Assert no horizontal overflow, broken image, injected element, extra request or console output.
    """
    page, events = browser.new_page(viewport={"width": 360, "height": 700}), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", events.append)
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    page.goto(path.absolute().as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator("script, b").count() == 0
    assert events == [path.absolute().as_uri()]
    return page


def read_table_cells(page, section):
    rows = page.locator(f"#{section} tbody tr").all()
    return [[cell.strip() for cell in row.locator("th, td").all_text_contents()] for row in rows]


def replace_classes_and_domains(run, classes, domains):
    """Set the `classes` of `run`, and replace its evaluation data with the test `domains`."""
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"classes": classes}))
    (run / "thresholds.json").unlink(missing_ok=True)
    annotation_path = write_squares_dataset(run.with_name("relabelled"), 4, 3, classes)
    text = re.sub(r"(?m)^val = .*\n", "", (run / "settings.toml").read_text())
    test_entries = "\n".join(f"'{name}' = '{annotation_path}'" for name in domains)
    (run / "settings.toml").write_text(re.sub(r"(?m)^dusk = .*", lambda _: test_entries, text))
    return annotation_path


def test_report_matches_command_outputs(cli, run, browser):
    calibration = cli("calibrate", "--json").json
    fog = cli("eval", "--corruption", "fog", "--sample", 2, "--json").json["domains"]["val"]
    evaluation = cli("eval", "--json").json
    assert "runs/squares/report.html" in cli("report").stderr
    page = open_and_validate_report(browser, run / "report.html")

    val, dusk = (evaluation["domains"][name]["d-ece"] for name in ("val", "dusk"))
    low, high = evaluation["intervals"]["domains"]["dusk"]["d-ece"]
    assert (
        read_table_cells(page, "metrics")[1][2]
        == f"{100 * dusk:.1f} [{100 * low:.1f}, {100 * high:.1f}]"
    )
    assert f"{100 * (dusk - val):+z.1f} [" in read_table_cells(page, "change-from-the-source")[0][2]
    displayed_errors = re.findall(r"D-ECE ([\d.]+)%", page.inner_text("#calibration"))
    calibration_domains = [
        domain for stage in ("before", "after") for domain in calibration[stage].values()
    ]
    assert displayed_errors == [f"{100 * domain['d-ece']:.1f}" for domain in calibration_domains]
    severities = fog["corruptions"]["fog"]["severities"]
    assert read_table_cells(page, "corruptions")[0][2:7] == [
        f"{100 * value:.1f}" for value in severities
    ]
    threshold = json.loads((run / "thresholds.json").read_text())["red"]
    assert read_table_cells(page, "thresholds")[0][:3] == [
        "red",
        f"{threshold['delivered']:.3f}",
        f"{threshold['raw']:.3f}",
    ]
    operating_point = evaluation["domains"]["dusk"]["deployed"]
    percentages = [f"{100 * operating_point[key]:.1f}" for key in ("precision", "recall")]
    assert read_table_cells(page, "as-deployed")[1][:5] == [
        "dusk",
        "24",
        str(operating_point["detections"]),
        *percentages,
    ]
    red, blue, _ = read_table_cells(page, "confusion-matrix")[3:]
    assert int(red[1]) + int(blue[2]) == round(24 * operating_point["recall"])
    assert page.locator("#false-positives img").count() == 12
    assert page.locator("#precision-and-recall svg").count() == 2
    loss_points = page.locator("#training polyline.series-0").first.get_attribute("points").split()
    assert len(loss_points) == len((run / "log.jsonl").read_text().splitlines())
    assert page.inner_text("pre").strip() == (run / "settings.toml").read_text().strip()

    bar_selector = "svg [style*='fill: var(--bar)']"
    assert page.locator(f"#calibration figure:has({bar_selector})").count() == 4

    def get_background_colour(**media):
        page.emulate_media(**media)
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    assert get_background_colour(color_scheme="dark") != get_background_colour(
        color_scheme="dark", media="print"
    )


def test_report_with_1000_classes_is_escaped_and_under_1_mb(run, browser):
    classes = [*SPECIAL_CHARACTER_NAMES, "long" * 60, *(f"class {number}" for number in range(993))]
    (run / "model.safetensors").write_bytes(serialize_expanded_weights(run, len(classes)))
    annotation_path = replace_classes_and_domains(
        run, classes, [*SPECIAL_CHARACTER_NAMES[:2], "wide" * 60]
    )
    document = json.loads(annotation_path.read_text())
    first_annotation = document["annotations"][0]
    document["annotations"] += [
        first_annotation | {"id": 99 + category_id, "category_id": category_id}
        for category_id in range(3, 1001)
    ]
    annotation_path.write_text(json.dumps(document))

    path = report(run, bootstrap=20)
    assert path.stat().st_size < 1_000_000
    page = open_and_validate_report(browser, path)
    names = page.locator("#classes > .table-container tbody th").all_text_contents()
    assert names == classes[:20]
    assert "class 992" in page.inner_text("#classes")
    assert page.locator("#metrics figcaption").all_text_contents()[:2] == list(
        SPECIAL_CHARACTER_NAMES[:2]
    )
    matrix = page.locator("#confusion-matrix tbody").first.locator("th").all_text_contents()
    assert matrix == [*classes[:11], "other classes", "No object"]
    assert "too few objects of <script>" in page.inner_text("#metrics")
    legend = page.locator("#precision-and-recall .legend").first.locator("li")
    assert legend.all_text_contents()[1:] == list(SPECIAL_CHARACTER_NAMES)


def serialize_expanded_weights(run, class_count):
    """Return the run's weights padded to `class_count` classes; new classes are never detected."""
    weights = load_file(run / "model.safetensors")
    for name, fill_value in [("weight", 0), ("bias", -20)]:
        original_tensor = weights[key := f"head.classification_head.cls_logits.{name}"]
        weights[key] = np.concatenate(
            [
                original_tensor,
                np.full(
                    (class_count - 2, *original_tensor.shape[1:]), fill_value, original_tensor.dtype
                ),
            ]
        )
    return save(weights)


def test_names_are_escaped_in_terminal_csv_and_plots(cli, run):
    replace_classes_and_domains(run, SPECIAL_CHARACTER_NAMES[1:3], SPECIAL_CHARACTER_NAMES)
    lines = [line.split("  ") for line in cli("eval", "--per-class").stdout.splitlines()]
    assert set(SPECIAL_CHARACTER_NAMES) <= {line[0] for line in lines}
    assert set(SPECIAL_CHARACTER_NAMES[1:3]) <= {
        cell.strip() for line in lines for cell in line[1:]
    }

    rows = list(
        csv.DictReader(cli("compare", "--per-class", "--format", "csv").stdout.splitlines())
    )
    assert {row["domain"] for row in rows} == {*SPECIAL_CHARACTER_NAMES, "'=1+1"} - {"=1+1"}
    assert {row["class"] for row in rows} == {"", "'=1+1", "[bold]"}

    chart = ["--corruption", "contrast", "--sample", 1, "--chart", "chart.svg"]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        cli("reliability-plot", "names.svg")
        cli(
            "eval", "--test", f"{SPECIAL_CHARACTER_NAMES[-1]}={run.with_name('relabelled')}", *chart
        )
    assert set(SPECIAL_CHARACTER_NAMES) <= set(ElementTree.parse("names.svg").getroot().itertext())
    titles = ElementTree.parse("chart.svg").getroot().itertext()
    assert any(title.startswith(f"{SPECIAL_CHARACTER_NAMES[-1]}: ") for title in titles)


def test_overwrites_only_existing_reports(cli, run):
    Path("existing.html").write_bytes(b"<!doctype html>\n\xff mine")
    for out, message in [
        ("existing.html", "not a divalign"),
        ("runs", "directory"),
        ("a.png", ".html"),
    ]:
        result = cli("report", "--out", out)
        assert (result.exit_code, message in result.stderr) == (2, True)
    assert Path("existing.html").read_bytes().endswith(b"mine")

    html_with_log = report(run, out="new/page.html").read_text(encoding="utf-8")
    (run / "log.jsonl").unlink()
    html_without_log = report(run, out="new/page.html").read_text(encoding="utf-8")
    assert ('id="training"' in html_with_log, 'id="training"' in html_without_log) == (True, False)
    assert [path.name for path in Path("new").iterdir()] == ["page.html"]


def test_test_option_locates_moved_data(cli, run):
    data_directory = replace_classes_and_domains(run, ("red", "blue"), ["night"]).parent
    data_directory.rename("moved")
    (run / "scores.json").unlink()
    result = cli("report")
    assert (result.exit_code, "--test" in result.stderr, str(data_directory) in result.stderr) == (
        2,
        True,
        True,
    )
    assert cli("report", "--test", "val=moved", "--test", "night=moved").exit_code == 0
    assert "Change from the source" in (run / "report.html").read_text(encoding="utf-8")
