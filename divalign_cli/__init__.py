"""Object detectors that keep their accuracy and calibration in domains without labels.

Names are imported on first use, so that `divalign --help` does not wait for torch.
"""

from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from divalign_cli.api.audit import audit as audit
    from divalign_cli.api.augment_preview import augment_preview as augment_preview
    from divalign_cli.api.calibrate import calibrate as calibrate
    from divalign_cli.api.compare import compare as compare
    from divalign_cli.api.distill import distill as distill
    from divalign_cli.api.evaluate import evaluate as evaluate
    from divalign_cli.api.evaluate_corruptions import evaluate_corruptions as evaluate_corruptions
    from divalign_cli.api.export import export as export
    from divalign_cli.api.load import Model as Model
    from divalign_cli.api.load import load as load
    from divalign_cli.api.pick import pick as pick
    from divalign_cli.api.predict import predict as predict
    from divalign_cli.api.prepare_data import prepare_data as prepare_data
    from divalign_cli.api.reliability_plot import reliability_plot as reliability_plot
    from divalign_cli.api.report import report as report
    from divalign_cli.api.show_channels import show_channels as show_channels
    from divalign_cli.api.show_detections import show_detections as show_detections
    from divalign_cli.api.sweep import sweep as sweep
    from divalign_cli.api.train import train as train
    from divalign_cli.corruptions import corrupt as corrupt
    from divalign_cli.datasets import ReadOptions as ReadOptions
    from divalign_cli.datasets import read_image as read_image
    from divalign_cli.errors import InputError as InputError
    from divalign_cli.errors import RunError as RunError
    from divalign_cli.runs import load_settings as load_settings
    from divalign_cli.settings import preset_names as preset_names
    from divalign_cli.structures import Detections as Detections

_MODULE_BY_NAME = {
    file.name: f"api.{file.name}" for file in iter_modules([f"{__path__[0]}/api"])
} | {
    "Detections": "structures",
    "InputError": "errors",
    "Model": "api.load",
    "ReadOptions": "datasets",
    "RunError": "errors",
    "corrupt": "corruptions",
    "load_settings": "runs",
    "preset_names": "settings",
    "read_image": "datasets",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
