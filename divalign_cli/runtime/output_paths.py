"""Output path validation, to be called before slow work, and the generated-directory marker."""

import os
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from divalign_cli.errors import InputError

# Marks a directory of generated images, which the search for input files skips.
GENERATED_DIRECTORY_MARKER = ".divalign-drawn"


def check_output_file(
    path: Path,
    suffixes: Collection[str] = (),
    *,
    input_paths: Iterable[str | Path] = (),
    is_replaceable: Callable[[Path], bool] | None = None,
    file_description: str = "a file that divalign wrote",
    force: bool | None = None,
    advice: str = "Choose another --out",
) -> None:
    """Raise `InputError` unless a file may be written at `path`.

    `path` must not be a directory, or the same file as any of `input_paths` (links included). If
    `suffixes` (lower case, with the dot) is not empty, `path` must have one of them. An existing
    file is rejected if `is_replaceable` returns false for it; the message then says that it is not
    `file_description`:

        check_output_file(path, [".onnx"], is_replaceable=is_onnx, file_description="an ONNX model")

    `force` is the value of `--force`, which skips `is_replaceable`; None if the command has none.
    `advice` is the error message's suggested fix, without a final full stop.
    """
    if path.is_dir():
        raise InputError(f"{path} is a directory. Pass the path of a file to write.")
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(
            f"{path}: cannot write this type of file. End the name with {', '.join(suffixes)}."
        )
    if not path.exists():
        return
    if any(Path(input_path).exists() and path.samefile(input_path) for input_path in input_paths):
        raise InputError(f"{path} is one of the inputs. {advice}.")
    if is_replaceable and not force and not is_replaceable(path):
        force_hint = "" if force is None else ", or pass --force to replace it"
        raise InputError(f"{path} exists and is not {file_description}. {advice}{force_hint}.")


def check_output_directory(
    directory: Path, new_paths: Iterable[Path] = (), command: str = "divalign"
) -> None:
    """Raise `InputError` if `directory` is a file, or if any of `new_paths` exists.

    `new_paths` are the files and directories that `command` will create in `directory`, which may
    already exist and contain other files:

        check_output_directory(run.directory, run.list_artifact_paths(), "train")
    """
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file. Pass a directory as --out.")
    for path in filter(os.path.lexists, new_paths):
        raise InputError(f"{path} exists, and {command} overwrites nothing. Choose another --out.")
