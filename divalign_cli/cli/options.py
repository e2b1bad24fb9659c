"""Option types shared by several commands, and parsers from their values to API arguments."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from divalign_cli.errors import InputError

if TYPE_CHECKING:
    from divalign_cli.datasets import ReadOptions

_DATA_PANEL = "Reading data"
_RESULTS_FILE_PANEL = "Any detector's results, instead of a run"
_SCORING_PANEL = "Scoring"

RunDirectoryArgument = Annotated[
    Path | None,
    Argument(metavar="[RUN]", help="Run directory. Default: the newest finished run under ./runs."),
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON document instead of tables.")]
DeviceOption = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
PresetOption = Annotated[
    str | None,
    Option(
        metavar="NAME_OR_FILE", help="Preset name (see `presets`) or TOML file. Default: robust."
    ),
]
OverridesOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a setting, as in train.steps=500."),
]
TrainDataOption = Annotated[
    list[str] | None,
    Option(
        "--train",
        metavar="DATA",
        help="Labelled training data; replaces all of the preset's data. Repeatable.",
    ),
]
TestDataOption = Annotated[
    list[str] | None,
    Option("--test", metavar="NAME=DATA", help="A labelled domain to evaluate on. Repeatable."),
]
ValDataOption = Annotated[
    str | None,
    Option(
        "--val",
        metavar="DATA",
        help="Validation data. Default: the dataset's val split, else 15% of --train.",
    ),
]
UnlabelledDataOption = Annotated[
    list[str] | None,
    Option(metavar="DATA", help="Unlabelled target-domain images to adapt to. Repeatable."),
]
MethodOption = Annotated[
    str | None, Option(help="source-only, diversify, divalign, channel-align, self-train or auto.")
]
StartFromOption = Annotated[
    Path | None, Option("--from", metavar="RUN", help="Fine-tune this run. The classes may differ.")
]
SeedOption = Annotated[int | None, Option(help="Random seed. Default: 0.")]
RunsOption = Annotated[
    list[Path] | None,
    Option("--run", help="Run directory. Repeatable. Default: the newest finished run."),
]
MetricsOption = Annotated[
    list[str] | None,
    Option(
        "--metric",
        help="map50, map, voc07, voc12, coco (its 12 numbers), mask-map50, mask-map, mask-coco, "
        "d-ece, laece0, laace0 or lrp. Repeatable. Default: the preset's, else map50 and d-ece.",
    ),
]
MinScoreOption = Annotated[
    list[str] | None,
    Option(
        metavar="[CLASS=]SCORE",
        help="Score threshold for all classes or for CLASS; 0 keeps all. Repeatable. "
        "Default: the run's threshold for each class.",
    ),
]
AgnosticNmsOption = Annotated[
    bool | None,
    Option(
        "--agnostic-nms/--no-agnostic-nms",
        help="Let boxes of different classes suppress each other. Default: on, unless the training "
        "labels have such pairs, the run predates this option, or --threshold is 0.",
        show_default=False,
    ),
]
ScaleOption = Annotated[
    str | None,
    Option(
        metavar="auto|fit|N",
        help="auto: search once per dataset or video. fit: resize each image to the training size. "
        "N: objects are N times as many pixels across as in the training images. "
        "Default: the run's.",
    ),
]
EffortOption = Annotated[
    str | None,
    Option(help="Training budget: quick, normal, high or max. Default: normal, or max on a GPU."),
]
ForceOption = Annotated[
    bool, Option("--force", help="Replace the output file even if divalign did not write it.")
]
PerClassOption = Annotated[bool, Option("--per-class", help="Also show per-class metrics.")]
RawScoresOption = Annotated[bool, Option("--raw", help="Use uncalibrated scores.")]

GroundTruthOption = Annotated[
    str | None,
    Option(
        "--truth",
        metavar="DATA",
        help="Ground-truth annotations.",
        rich_help_panel=_RESULTS_FILE_PANEL,
    ),
]
DetectionsFileOption = Annotated[
    Path | None,
    Option(
        metavar="RESULTS",
        help="A COCO results file, or an Ultralytics directory of text files with confidences.",
        rich_help_panel=_RESULTS_FILE_PANEL,
    ),
]
CalibratorFileOption = Annotated[
    Path | None,
    Option(
        metavar="JSON",
        help="Calibrator file written by `calibrate --out`.",
        rich_help_panel=_RESULTS_FILE_PANEL,
    ),
]

IouOption = Annotated[
    float | None,
    Option(help="IoU threshold for a true positive. Default: 0.5.", rich_help_panel=_SCORING_PANEL),
]
CalibrationThresholdOption = Annotated[
    float | None,
    Option(
        help="Minimum score for calibration metrics and fitting. Default: 0.3.",
        rich_help_panel=_SCORING_PANEL,
    ),
]
BinCountOption = Annotated[
    int | None,
    Option(help="Number of score bins. Default: 10 for D-ECE.", rich_help_panel=_SCORING_PANEL),
]

AnnotationFormatOption = Annotated[
    str | None,
    Option(
        "--format", help="The annotation format, if it is ambiguous.", rich_help_panel=_DATA_PANEL
    ),
]
SkipBadOption = Annotated[
    bool,
    Option("--skip-bad", help="Skip unreadable images and list them.", rich_help_panel=_DATA_PANEL),
]
RenameClassesOption = Annotated[
    list[str] | None,
    Option(
        metavar="OLD=NEW",
        help="Rename a class, or merge it into another.",
        rich_help_panel=_DATA_PANEL,
    ),
]
DropClassesOption = Annotated[
    list[str] | None, Option(metavar="CLASS", help="Exclude a class.", rich_help_panel=_DATA_PANEL)
]


def parse_key_value_pairs(
    option_name: str, expected_format: str, option_values: list[str] | None
) -> dict[str, str]:
    """Parse repeated `NAME=VALUE` options into a dictionary.

    `option_name` and `expected_format` appear in the `InputError` for a malformed value.
    Conflicting values for one name are an error too, except for `--set`.
    """
    values_by_name: dict[str, str] = {}
    for text in option_values or []:
        name, separator, value = (part.strip() for part in text.partition("="))
        if not (name and separator and value):
            raise InputError(f'{option_name} takes {expected_format}, not "{text}".')
        if values_by_name.setdefault(name, value) != value and option_name != "--set":
            raise InputError(f'{option_name} names "{name}" twice. Pass each name once.')
        values_by_name[name] = value  # as in other tools, a later --set wins
    return values_by_name


def parse_min_scores(option_values: list[str] | None) -> dict[str, float] | None:
    """Parse repeated `--threshold [CLASS=]SCORE` options into `Model.predict`'s `threshold`."""
    from divalign_cli.engine.inference.postprocessing import WILDCARD_CLASS

    min_scores = {}
    for text in option_values or []:
        name, separator, score = text.rpartition("=")
        try:
            min_scores[name.strip() if separator else WILDCARD_CLASS] = float(score)
        except ValueError:
            raise InputError(
                f'--threshold takes a score or CLASS=SCORE, such as 0.5 or car=0.5, not "{text}".'
            ) from None
    return min_scores or None


def parse_overrides(option_values: list[str] | None) -> dict[str, str]:
    return parse_key_value_pairs("--set", "KEY=VALUE, such as train.steps=500", option_values)


def parse_test_domains(option_values: list[str] | None) -> dict[str, str] | None:
    """Parse repeated `--test NAME=DATA` options. Return None if there are none."""
    expected_format = "NAME=DATA, such as night=night/test.json"
    return parse_key_value_pairs("--test", expected_format, option_values) or None


def build_read_options(
    annotation_format: str | None = None,
    skip_bad: bool = False,
    rename: list[str] | None = None,
    drop: list[str] | None = None,
) -> ReadOptions:
    """Build `ReadOptions` from the values of `--format`, `--skip-bad`, `--rename` and `--drop`."""
    from divalign_cli.datasets import ReadOptions

    return ReadOptions(
        format=annotation_format,
        skip_bad=skip_bad,
        rename=parse_key_value_pairs("--rename", "OLD=NEW, such as motor=motorbike", rename),
        drop=drop or (),
    )


def build_training_overrides(
    set_values: list[str] | None, read_options: ReadOptions
) -> dict[str, Any]:
    """Merge the `--set` values with the non-default `read_options`, as `data.*` settings."""
    data_overrides = {f"data.{key}": value for key, value in vars(read_options).items() if value}
    return parse_overrides(set_values) | data_overrides
