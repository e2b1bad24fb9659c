"""Decode each image once, in parallel, and cache its metadata until the file changes."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec

from divalign_cli.datasets.dataset import Dataset
from divalign_cli.errors import InputError
from divalign_cli.media.bit_depth import compute_common_value_range
from divalign_cli.media.images import is_multipage, probe_image
from divalign_cli.runtime.cores import get_usable_core_count
from divalign_cli.runtime.files import (
    create_private_directory,
    get_cache_directory,
    write_atomically,
)

_log = logging.getLogger(__name__)

DIGEST_BYTES = 12
_CACHE_VERSION = 5
_MIN_IMAGES_TO_LOG = 2000


class ImageInfo(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The `ImageProbe` fields and the digest of an image file, or its decoding error."""

    height: int = 0  # after EXIF orientation
    width: int = 0
    is_transposed: bool = False
    thumbnail: bytes = b""
    intensity_range: tuple[float, float] | None = None  # only for bit depths above 8
    digest: bytes = b""  # hash of the file's content
    file_signature: str = ""  # the file's size, mtime and ctime when it was decoded
    error_message: str = ""
    is_multipage: bool = False


def get_image_paths(dataset: Dataset) -> list[str]:
    root = os.path.abspath(dataset.root)
    return [os.path.normpath(os.path.join(root, name)) for name in dataset.file_names.tolist()]


def inspect_images(paths: Sequence[str]) -> list[ImageInfo]:
    """Return the `ImageInfo` of each path, decoding only the files without a valid cache entry."""
    directories = dict.fromkeys(map(os.path.dirname, paths))
    info_by_path = {
        path: info for directory in directories for path, info in _read_cache(directory).items()
    }
    stale_paths = [
        path
        for path in paths
        if path not in info_by_path or info_by_path[path].file_signature != get_file_signature(path)
    ]
    if len(stale_paths) >= _MIN_IMAGES_TO_LOG:
        _log.info(
            "Decoding %s images; the results are cached for later runs.", f"{len(stale_paths):,}"
        )
    core_count = get_usable_core_count()
    batch_size = max(1, min(64, len(stale_paths) // (4 * core_count)))
    batches = [
        stale_paths[start : start + batch_size] for start in range(0, len(stale_paths), batch_size)
    ]
    new_entries_by_directory: dict[str, dict[str, ImageInfo]] = defaultdict(dict)
    pool = ThreadPoolExecutor(core_count)  # threads are enough: decoders and hashes release the GIL
    try:
        for batch_infos in pool.map(
            lambda batch: {path: _inspect_image(path) for path in batch}, batches
        ):
            info_by_path |= batch_infos
            for path, info in batch_infos.items():
                if not info.error_message:
                    new_entries_by_directory[os.path.dirname(path)][path] = info
    finally:  # also on Ctrl-C, so that completed batches are cached
        pool.shutdown(cancel_futures=True)
        for directory, new_entries in new_entries_by_directory.items():
            _write_cache(directory, new_entries)
    return [info_by_path[path] for path in paths]


def read_image_header(path: str) -> ImageInfo:
    """Return an `ImageInfo` with only the size and orientation, without decoding the pixels."""
    try:
        return ImageInfo(*probe_image(path, decode=False))
    except InputError as error:
        return ImageInfo(error_message=str(error))


def compute_dataset_fingerprint(dataset: Dataset) -> str:
    """Hash the file names and contents of the images. Annotations do not affect the hash."""
    digests = [info.digest for info in inspect_images(get_image_paths(dataset))]
    serialized = msgspec.msgpack.encode([dataset.file_names.tolist(), digests])
    return hashlib.sha256(serialized).hexdigest()[:32]


def compute_dataset_value_range(dataset: Dataset) -> list[float]:
    """Return the black and white levels for the images above 8 bits, or [] if there are none."""
    return compute_common_value_range(
        [
            info.intensity_range
            for info in inspect_images(get_image_paths(dataset))
            if info.intensity_range
        ]
    )


def get_file_signature(path: str) -> str:
    """Return the file's size, mtime and ctime as a string, or "" if it is missing."""
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _inspect_image(path: str) -> ImageInfo:
    # Read before decoding, so that a concurrent modification invalidates the cache entry.
    signature = get_file_signature(path)
    try:
        probe = probe_image(path, decode=True)
    except InputError as error:
        return ImageInfo(error_message=str(error))
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()[:DIGEST_BYTES]
    return ImageInfo(*probe, digest, signature, is_multipage=is_multipage(path))


def _get_cache_path(directory: str) -> Path:
    name = hashlib.sha256(os.fsencode(directory)).hexdigest()[:32]
    return get_cache_directory() / f"images-{_CACHE_VERSION}" / f"{name}.msgpack"


def _read_cache(directory: str) -> dict[str, ImageInfo]:
    try:
        return msgspec.msgpack.decode(
            _get_cache_path(directory).read_bytes(), type=dict[str, ImageInfo]
        )
    except OSError, ValueError, msgspec.MsgspecError:
        return {}


def _write_cache(directory: str, new_entries: dict[str, ImageInfo]) -> None:
    # Write errors are ignored: without a cache entry, the image is only decoded again.
    with (
        suppress(OSError, UnicodeError),
        write_atomically(_get_cache_path(directory)) as temporary_path,
    ):
        create_private_directory(temporary_path.parent)
        temporary_path.write_bytes(msgspec.msgpack.encode(_read_cache(directory) | new_entries))
