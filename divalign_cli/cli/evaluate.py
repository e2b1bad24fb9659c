from pathlib import Path
from typing import Annotated

from typer import Option

from divalign_cli.cli import options
from divalign_cli.cli.console import print_json, print_status, stdout_console
from divalign_cli.errors import InputError

_ROBUSTNESS_PANEL = "Robustness to corruptions"


def evaluate(
    run: options.RunDirectoryArgument = None,
    test: options.TestDataOption = None,
    metrics: options.MetricsOption = None,
    per_class: options.PerClassOption = False,
    raw: options.RawScoresOption = False,
    scale: options.ScaleOption = None,
    device: options.DeviceOption = "auto",
    json: options.JsonOption = False,
    ground_truth: options.GroundTruthOption = None,
    detections: options.DetectionsFileOption = None,
    calibrator: options.CalibratorFileOption = None,
    iou: options.IouOption = None,
    threshold: options.CalibrationThresholdOption = None,
    bins: options.BinCountOption = None,
    max_detections: Annotated[
        int | None,
        Option(
            help="Maximum detections per image and class. Default: 100.", rich_help_panel="Scoring"
        ),
    ] = None,
    box_features: Annotated[
        list[str] | None,
        Option(
            "--box-feature",
            help="Bin D-ECE by cx, cy, w or h too. Repeatable.",
            rich_help_panel="Scoring",
        ),
    ] = None,
    bootstrap: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Bootstrap resamples for 95% intervals; 0 disables them. "
            "Default: up to 1000 for a run, fewer on large datasets.",
            rich_help_panel="Scoring",
        ),
    ] = None,
    corruptions: Annotated[
        bool,
        Option(
            "--corruptions",
            help="Compute AP under each corruption, mPC and rPC.",
            rich_help_panel=_ROBUSTNESS_PANEL,
        ),
    ] = False,
    corruption: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Corruption to evaluate. Repeatable. Default: ImageNet-C's 19.",
            rich_help_panel=_ROBUSTNESS_PANEL,
        ),
    ] = None,
    sample: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Evaluate a random sample of N images.",
            rich_help_panel=_ROBUSTNESS_PANEL,
        ),
    ] = None,
    seed: Annotated[int, Option(help="Seed for --sample.", rich_help_panel=_ROBUSTNESS_PANEL)] = 0,
    chart: Annotated[
        Path | None,
        Option(
            help="Chart path. Default: robustness.png in the run.",
            rich_help_panel=_ROBUSTNESS_PANEL,
        ),
    ] = None,
    force: options.ForceOption = False,
    format: options.AnnotationFormatOption = None,
    skip_bad: options.SkipBadOption = False,
    rename: options.RenameClassesOption = None,
    drop: options.DropClassesOption = None,
) -> None:
    """Evaluate a run on its domains, or any detector's results file."""
    test_domains = options.parse_test_domains(test)
    read_options = options.build_read_options(format, skip_bad, rename, drop)
    if corruptions or corruption:
        if per_class or box_features or calibrator or bootstrap or {threshold, bins} != {None}:
            raise InputError(
                "--corruptions computes only mean AP. Remove the other scoring options."
            )
        if ground_truth or detections:
            raise InputError(
                "--corruptions needs a run, to detect on the corrupted images. Pass RUN "
                "instead of --truth and --detections."
            )
        from divalign_cli.api.evaluate_corruptions import evaluate_corruptions
        from divalign_cli.reports.robustness import build_robustness_table

        result = evaluate_corruptions(
            run,
            test=test_domains,
            corruptions=corruption or (),
            metrics=metrics,
            iou=iou,
            max_detections=max_detections,
            sample=sample,
            seed=seed,
            chart=chart,
            force=force,
            scale=scale,
            reading=read_options,
            device=device,
        )
        if json:
            print_json(result.to_json())
        else:
            stdout_console.print(
                *(
                    build_robustness_table(domain, scores)
                    for domain, scores in result.domains.items()
                )
            )
        print_status(f"Wrote {result.chart}")
        return
    if sample is not None or chart:
        raise InputError("--sample and --chart require --corruptions.")

    from divalign_cli.api import evaluate as evaluate_api

    evaluation = evaluate_api.evaluate(
        run,
        test=test_domains,
        truth=ground_truth,
        detections=detections,
        metrics=metrics,
        iou=iou,
        threshold=threshold,
        bins=bins,
        max_detections=max_detections,
        box_features=box_features,
        bootstrap=bootstrap,
        scale=scale,
        raw=raw,
        calibrator=calibrator,
        reading=read_options,
        device=device,
    )
    if json:
        print_json(evaluation.to_json())
        return
    from divalign_cli.reports.operating_point import build_evaluation_tables

    stdout_console.print(build_evaluation_tables(evaluation, per_class))
