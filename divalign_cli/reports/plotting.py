"""The shared matplotlib style, and atomic saving of figures."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from divalign_cli.runtime.files import write_atomically
from divalign_cli.runtime.generated_images import (
    IMAGE_SIGNATURE,
    append_signature,
    is_generated_image,
)
from divalign_cli.runtime.output_paths import check_output_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which are distinguishable for colour-blind readers.
SERIES_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
FOREGROUND_COLOUR = "#333333"
_SIGNATURE_KEY_BY_SUFFIX = {".png": "Software", ".svg": "Creator", ".pdf": "Creator"}
_RC_PARAMS: Any = {
    "font.size": 9,
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": FOREGROUND_COLOUR,
    "axes.axisbelow": True,
    "grid.color": "#E6E6E6",
    "grid.linewidth": 0.6,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers reject the default Type 3 fonts
}


def check_plot_path(
    path: Path, *, force: bool = False, advice: str = "Choose another path"
) -> None:
    """Call `check_output_file` for `open_figure_file`, which would replace any file at `path`."""
    check_output_file(
        path,
        _SIGNATURE_KEY_BY_SUFFIX,
        is_replaceable=is_generated_image,
        file_description="a plot that divalign wrote",
        force=force,
        advice=advice,
    )


@contextmanager
def create_styled_figure(
    size_inches: tuple[float, float], extra_rc: Any = None
) -> Iterator[Figure]:
    """Yield a figure, with the shared rcParams and `extra_rc` applied until the block ends."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_RC_PARAMS), rc_context(extra_rc):
        yield Figure(size_inches, layout="constrained")


@contextmanager
def open_figure_file(path: Path, size_inches: tuple[float, float]) -> Iterator[Figure]:
    """Yield a figure, and save it to `path` on exit, in the format of the path's suffix."""
    check_output_file(path, _SIGNATURE_KEY_BY_SUFFIX)
    metadata = {_SIGNATURE_KEY_BY_SUFFIX[path.suffix.lower()]: IMAGE_SIGNATURE}
    with create_styled_figure(size_inches) as figure, write_atomically(path) as temporary_path:
        yield figure
        figure.savefig(temporary_path, dpi=200, metadata=metadata)
        append_signature(temporary_path)
