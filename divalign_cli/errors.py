"""Exceptions that the CLI prints as a message without a traceback, and name validation."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class InputError(Exception):
    """Invalid user files, options or settings. The message gives the location, cause and fix."""


class RunError(Exception):
    """A runtime failure on valid input, such as diverged training."""


class TrainingDivergedError(RunError):
    """The training loss is not finite. Unlike other errors, this is raised on all ranks at once."""


class NonFiniteOutputError(RunError):
    """A detector's outputs contain NaN or infinity, which NMS would silently drop."""


def format_suggestion(name: str, valid_names: Iterable[str], max_listed_names: int = 100) -> str:
    """Return a sentence that suggests the closest of `valid_names` to `name`.

    Without a close match, list all valid names, or return "" if they exceed `max_listed_names`.
    """
    names_by_casefold = {valid_name.casefold(): valid_name for valid_name in valid_names}
    if close_matches := get_close_matches(name.casefold(), names_by_casefold, n=1):
        return f'Did you mean "{names_by_casefold[close_matches[0]]}"?'
    return (
        f"Choose from: {', '.join(names_by_casefold.values())}."
        if len(names_by_casefold) <= max_listed_names
        else ""
    )


def validate_names(
    kind: str, names: Iterable[str], valid_names: Collection[str]
) -> tuple[str, ...]:
    """Return `names` without duplicates, or raise `InputError` for one not in `valid_names`.

    `kind` is the noun used in the error message, such as "metric".
    """
    names = tuple(names)
    for name in names:
        if not isinstance(name, str) or name not in valid_names:
            raise InputError(
                f'There is no {kind} called "{name}". {format_suggestion(str(name), valid_names)}'
            )
    return tuple(dict.fromkeys(names))
