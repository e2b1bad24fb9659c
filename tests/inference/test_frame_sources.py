"""Frame sources: order, chunking, unreadable files, sharding and thread shutdown."""

import threading
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from video_files import write_video

from divalign_cli import InputError
from divalign_cli.media import frame_sources
from divalign_cli.media.frame_sources import ArraySource, ImageFileSource, VideoSource

FRAME_COUNT, FRAMES_PER_CHUNK, VALUE_STEP = 11, 3, 20
IMAGES = [np.full((32, 48, 3), VALUE_STEP * index, np.uint8) for index in range(FRAME_COUNT)]


@pytest.fixture(autouse=True)
def _limit_chunk_size(monkeypatch):
    monkeypatch.setattr(frame_sources, "MAX_CHUNK_BYTES", FRAMES_PER_CHUNK * IMAGES[0].nbytes)


@pytest.fixture
def paths(tmp_path):
    paths = [str(tmp_path / f"{index}.png") for index in range(FRAME_COUNT)]
    for path, image in zip(paths, IMAGES, strict=True):
        PIL.Image.fromarray(image).save(path)
    return paths


@pytest.fixture(params=["arrays", "files", "video"])
def source(request, paths, tmp_path):
    if request.param == "video":
        return VideoSource(write_video(tmp_path / "a.mp4", IMAGES))
    return ArraySource(IMAGES) if request.param == "arrays" else ImageFileSource(paths, [], "files")


def decode_index(image):
    return round(image.mean() / VALUE_STEP)


def read_chunk_indices(source):
    return [[frame.frame_index for frame in chunk] for chunk in source.iter_chunks()]


def test_yields_every_frame_in_order(source):
    frames = [frame for chunk in source.iter_chunks() for frame in chunk]
    assert [frame.frame_index for frame in frames] == list(range(FRAME_COUNT))
    assert [decode_index(frame.image) for frame in frames] == list(range(FRAME_COUNT))
    assert source.frame_count == FRAME_COUNT
    assert (source.sizes_hw == (32, 48)).all()


def test_sample_is_bounded_and_reproducible(source):
    rows = np.arange(len(source.sizes_hw))
    first, second = (list(map(decode_index, source.sample_images(rows, 4))) for _ in range(2))
    assert first == second
    assert 2 <= len(set(first)) == len(first) <= 4


def test_sample_prefix_spans_the_source(source):
    sample = source.sample_images(np.arange(len(source.sizes_hw)), FRAME_COUNT)
    assert max(map(decode_index, sample[:4])) > FRAME_COUNT // 2


def test_closing_stops_decoder_threads(source):
    initial_threads = set(threading.enumerate())
    chunks = source.iter_chunks()
    next(chunks)
    chunks.close()
    assert set(threading.enumerate()) <= initial_threads


def test_chunks_respect_byte_limit(paths):
    PIL.Image.new("RGB", (200, 200)).save(paths[4])  # exceeds the limit by itself
    expected_chunks = [[0, 1, 2], [3], [4], [5, 6, 7], [8, 9, 10]]
    assert read_chunk_indices(ImageFileSource(paths, [], "files")) == expected_chunks


def test_empty_file_list_yields_no_chunks():
    assert read_chunk_indices(ImageFileSource([], [], "files")) == []


def test_unreadable_files_are_reported_once_or_raised(paths):
    Path(paths[1]).write_text("not an image")
    Path(paths[7]).unlink()
    errors = []
    source = ImageFileSource(paths, [], "files", on_error=errors.append)
    assert source.sizes_hw[[1, 7]].tolist() == [[0, 0], [0, 0]]
    assert len(source.sample_images(np.arange(FRAME_COUNT), FRAME_COUNT)) == FRAME_COUNT - 2
    indices = [index for chunk in read_chunk_indices(source) for index in chunk]
    assert indices == [0, 2, 3, 4, 5, 6, 8, 9, 10]
    for error, name in zip(errors, ("1.png", "7.png"), strict=True):
        assert name in str(error)
    with pytest.raises(InputError, match=r"1\.png"):
        read_chunk_indices(ImageFileSource(paths, [], "files"))


@pytest.mark.parametrize("world_size", [2, 3, 5])
def test_shards_partition_the_unsharded_chunks(paths, world_size):
    shards = [
        read_chunk_indices(ImageFileSource(paths, [], "files", shard=slice(rank, None, world_size)))
        for rank in range(world_size)
    ]
    expected_chunks = read_chunk_indices(ImageFileSource(paths, [], "files"))
    assert sorted(chunk for shard in shards for chunk in shard) == expected_chunks


def test_transform_receives_image_and_path_index(paths):
    source = ImageFileSource(paths, [], "files", transform=lambda image, index: image + index)
    values = [int(frame.image[0, 0, 0]) for chunk in source.iter_chunks() for frame in chunk]
    assert values == [(VALUE_STEP + 1) * index for index in range(FRAME_COUNT)]


def test_video_stride_preserves_frame_indices(tmp_path):
    source = VideoSource(write_video(tmp_path / "a.mp4", IMAGES), 3)
    assert read_chunk_indices(source) == [[0, 3, 6], [9]]
