"""`audit` and the out-of-distribution warning of `predict`, checked against measured metrics."""

import json
import re
import shutil
from pathlib import Path

import pytest
from synthetic_images import generate_textured_image, write_frame_dataset
from tiny import FAMILIES, TINY_OVERRIDES, make_tiny_robust_overrides, write_squares_dataset

from divalign_cli import InputError, audit, evaluate, predict, train
from divalign_cli.engine.inference.torch_detector import TorchDetector
from divalign_cli.media import frame_sources

NO_ESTIMATE = {"estimate": None, "low": None, "high": None}


@pytest.fixture(scope="module")
def domains(tmp_path_factory):
    """An image-only directory and a separate annotation file, by domain name."""
    root = tmp_path_factory.mktemp("audited")
    labels = {
        "source": write_squares_dataset(root / "source", 40, seed=7),
        "dim": write_squares_dataset(root / "dim", 40, seed=8, brightness=0.6),
        "textures": write_frame_dataset(
            root / "textures", [generate_textured_image(seed) // 2 for seed in range(12)]
        ),
    }
    for name, path in labels.items():
        shutil.copytree(
            path.parent, root / f"{name}-images", ignore=shutil.ignore_patterns("*.json")
        )
    return {name: (root / f"{name}-images", path) for name, path in labels.items()}


def invalidate_data_paths(run):
    settings_path = run / "settings.toml"
    settings_path.write_text(settings_path.read_text().replace("labels.json", "missing.json"))


def test_source_images_are_in_distribution_and_intervals_cover_measured_metrics(cli, run, domains):
    images, labels = domains["source"]
    metrics = evaluate(run, test={"new": labels}, bootstrap=0).to_json()["domains"]["new"]
    invalidate_data_paths(run)
    report = cli("audit", images, "--json").json
    assert (report["images"], report["verdict"]) == (40, "familiar")
    assert report["unfamiliar"] <= 0.15
    for name, measured_value in ({"map50": metrics["map50"]} | metrics["deployed"]).items():
        if name in ("map50", "precision", "recall"):
            low, high = report[name]["low"], report[name]["high"]
            assert low <= measured_value <= high <= low + 0.35
    assert json.loads(Path("runs/audit/audit.json").read_text()) == report
    assert audit(labels, run).map50.estimate == pytest.approx(report["map50"]["estimate"])


def test_ood_images_get_no_estimate_and_next_command_runs(cli, run, domains):
    result = cli("audit", domains["textures"][0], "--out", "out")
    assert ("No estimate can be trusted" in result.stdout, "Estimated" in result.stdout) == (
        True,
        False,
    )
    report = json.loads(Path("out/audit.json").read_text())
    assert (report["unfamiliar"], report["map50"], report["recall"]) == (
        1,
        NO_ESTIMATE,
        NO_ESTIMATE,
    )
    assert cli(*report["next_command"].split()[1:]).exit_code == 0


def test_page_lists_ood_images_first_and_escapes_file_names(run, domains, tmp_path):
    mixed = shutil.copytree(domains["source"][0], tmp_path / "mixed")
    shutil.copy(domains["textures"][0] / "0.jpg", mixed / "a&b's.jpg")
    page = audit(mixed, run, out=tmp_path / "out").page.read_text()
    ood_section, typical_section = page.split("<h2>")[1:]
    assert re.findall("<figcaption>(.*?)<", ood_section)[0] == "a&amp;b&#39;s.jpg"
    assert (ood_section.count("data:image/jpeg"), typical_section.count("data:image/jpeg")) == (
        6,
        6,
    )
    assert "://" not in page
    with pytest.raises(InputError, match="overwrites nothing"):
        audit(mixed, run, out=tmp_path / "out")


def test_samples_large_directory_and_skips_unreadable_files(cli, run, domains, monkeypatch):
    images = shutil.copytree(domains["source"][0], Path("many"))
    decoded_paths, read_image = set(), frame_sources.read_image

    def record_read(path, *arguments):
        decoded_paths.add(path)
        return read_image(path, *arguments)

    monkeypatch.setattr(frame_sources, "read_image", record_read)
    report = cli("audit", images, "--sample", 8, "--json").json
    assert (report["images"], report["available"]) == (8, 40)
    assert len(decoded_paths) == 8
    (images / "3.png").write_bytes(b"not an image")
    result = cli("audit", images, "--json")
    assert (result.json["images"], "3.png" in result.stderr) == (39, True)
    assert cli("audit", images / "3.png").exit_code == 2
    assert cli("audit", images, "--sample", 0).exit_code == 2


def test_missing_source_summary_is_recomputed_from_training_data(cli, run, domains):
    images, summary_path = domains["dim"][0], run / "source.json"
    first = cli("audit", images, "--json").json
    summary_path.write_bytes(summary_path.read_bytes()[:-40])
    assert "source.json is damaged" in " ".join(cli("audit", images).stderr.split())
    assert predict(images, run, draw=False).unfamiliar is None
    summary_path.unlink()
    second = cli("audit", images, "--json").json
    assert second["unfamiliar"] == first["unfamiliar"]
    assert second["map50"] == pytest.approx(first["map50"], abs=1e-4)
    summary_path.unlink()
    invalidate_data_paths(run)
    result = cli("audit", images)
    assert (result.exit_code, "missing.json" in result.stderr) == (2, True)


def test_predict_warns_of_ood_images_without_extra_inference(cli, run, domains, monkeypatch):
    batch_sizes, run_network = [], TorchDetector._run_network

    def record_batch_size(detector, batch):
        batch_sizes.append(len(batch.images))
        return run_network(detector, batch)

    monkeypatch.setattr(TorchDetector, "_run_network", record_batch_size)
    options = ("--no-draw", "--scale", "fit")
    assert "calibrated" not in cli("predict", domains["source"][0], *options).stderr
    warning = " ".join(cli("predict", domains["textures"][0], *options).stderr.split())
    assert "12 of 12 images are unfamiliar" in warning
    assert ("not calibrated" in warning, "divalign audit" in warning) == (True, True)
    assert sum(batch_sizes) == 52


def test_estimates_use_current_thresholds(cli, run, domains):
    estimates = []
    for raw in (0.05, 0.5, 1.0):
        thresholds = json.loads((run / "thresholds.json").read_text())
        edited = {name: threshold | {"raw": raw} for name, threshold in thresholds.items()}
        (run / "thresholds.json").write_text(json.dumps(edited))
        estimates.append(audit(domains["source"][0], run))
    low, high, above_all = estimates
    assert low.map50 == high.map50 == above_all.map50
    assert low.precision.estimate < high.precision.estimate
    assert low.recall.estimate > high.recall.estimate > above_all.recall.estimate == 0
    assert above_all.precision.estimate is None


@pytest.mark.parametrize("family", [*FAMILIES[1:4], "default"])
def test_audits_each_family_without_validation_set(family, squares, domains, tmp_path):
    preset, overrides = "small-fcos", TINY_OVERRIDES | {"model.detector": family}
    if family == "default":
        preset, overrides = "robust", make_tiny_robust_overrides(tmp_path)
    overrides |= {"data.val_fraction": 0, "train.steps": 1}
    run = train(preset, train=squares["val"], overrides=overrides, out=tmp_path / "run").run
    source_result, ood_result = (
        audit(domains[name][0], run, out=tmp_path / name) for name in ("source", "textures")
    )
    assert (source_result.unfamiliar <= 0.25, ood_result.unfamiliar) == (True, 1)
    assert (source_result.verdict, "no validation set" in source_result.declined) == (
        "unknown",
        True,
    )
