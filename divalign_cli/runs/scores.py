"""Read `scores.json`: the metrics that a run stored when it was trained or last calibrated."""

from typing import Any

from divalign_cli.errors import InputError
from divalign_cli.metrics import DomainScores, ScoreOptions
from divalign_cli.metrics.domain_scores import ConfusionCounts
from divalign_cli.metrics.operating_point import OperatingPointCounts, OperatingPointMetrics
from divalign_cli.metrics.options import METRICS
from divalign_cli.runs.run import Run
from divalign_cli.runtime.files import read_json

_METRIC_BY_COCO_SUMMARY = {"coco": "map", "mask-coco": "mask-map"}


def read_stored_scores(run: Run) -> dict[str, DomainScores]:
    """Return the stored metrics by domain, without bootstrap samples; empty without the file."""
    if not run.scores_path.exists():
        return {}
    document = read_json(run.scores_path, dict[str, Any])
    try:
        return {name: _parse_scores(fields) for name, fields in document["domains"].items()}
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{run.scores_path} is damaged: {error!r}") from error


def _parse_scores(fields: dict[str, Any]) -> DomainScores:
    """Invert `DomainScores.to_json`. A COCO summary is reduced to its mAP."""
    values = {
        metric: fields[summary]["AP"]
        for summary, metric in _METRIC_BY_COCO_SUMMARY.items()
        if summary in fields
    }
    values |= {
        key: value
        for key, value in fields.items()
        if key in METRICS and key not in _METRIC_BY_COCO_SUMMARY
    }
    class_fields, deployed = fields["per_class"], fields["deployed"]
    # The image count is not stored. Without false positives, every count gives the stored rate, 0.
    rate = deployed["false_alarms_per_image"]
    image_count = round(deployed["false_alarms"] / rate) if rate else 1
    return DomainScores(
        values,
        {name: {key: row.get(key) for key in values} for name, row in class_fields.items()},
        _parse_counts(fields),
        {name: _parse_counts(row) for name, row in class_fields.items()},
        ScoreOptions(tuple(values), fields["iou"], fields["threshold"]),
        fields["calibrator"],
        fields["cross_validated"],
        deployed=OperatingPointMetrics(
            _parse_deployed_counts(fields, image_count),
            {name: _parse_deployed_counts(row, image_count) for name, row in class_fields.items()},
        ),
    )


def _parse_counts(fields: dict[str, Any]) -> ConfusionCounts:
    true_positive_count = round((fields["found"] or 0) * fields["objects"])
    return ConfusionCounts(fields["detections"], true_positive_count, fields["objects"])


def _parse_deployed_counts(fields: dict[str, Any], image_count: int) -> OperatingPointCounts:
    deployed, object_count = fields["deployed"], fields["objects"]
    return OperatingPointCounts(
        image_count,
        deployed["detections"],
        round((deployed["recall"] or 0) * object_count),
        deployed["false_alarms"],
        object_count,
    )
