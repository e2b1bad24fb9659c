import os
import signal
import time
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import make_tiny_settings, resolve_preset, write_squares_dataset

from divalign_cli.datasets import load_dataset
from divalign_cli.errors import InputError, RunError
from divalign_cli.loading.geometry import GeometricTransform, compute_input_hw, resize_image
from divalign_cli.loading.photometric import compute_histograms, match_histograms
from divalign_cli.loading.prefetch import prefetch_items
from divalign_cli.loading.training import TrainingBatches
from divalign_cli.settings import ResolvedInputSettings


@pytest.fixture
def squares(tmp_path):
    return load_dataset(write_squares_dataset(tmp_path, 8), "train")


@given(st.integers(0, 10**6), st.integers(60, 400), st.integers(60, 400), st.booleans())
def test_boxes_are_transformed_with_the_image(seed, height, width, rotate):
    image = np.zeros((height, width, 3), np.uint8)
    box = np.array([[width // 5, height // 3, width * 3 // 5, height * 5 // 6]])
    image[box[0, 1] : box[0, 3], box[0, 0] : box[0, 2]] = 255
    settings = ResolvedInputSettings(
        short_side=80, zoom=1.5, vertical_flip=rotate, quarter_turns=rotate
    )
    geometry = GeometricTransform.sample_random(
        image.shape[:2], settings, np.random.default_rng(seed)
    )
    rows, columns = np.nonzero(geometry.transform_image(image)[..., 0] > 127)
    pixel_bounds = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(geometry.transform_boxes(box)[0][0], pixel_bounds, atol=1)


def test_input_sizes_match_the_papers():
    settings = resolve_preset("urban-fcos").input
    assert compute_input_hw(720, 1280, settings) == (750, 1333)
    assert compute_input_hw(500, 375, settings) == (1067, 800)
    kitti = resolve_preset("kitti-rcnn").input
    assert (compute_input_hw(375, 1242, kitti), compute_input_hw(1024, 2048, kitti)) == (
        (375, 1242),
        (600, 1200),
    )


def test_downscaling_is_antialiased():
    stripes = np.zeros((900, 900, 3), np.uint8)
    stripes[:, ::3] = 255
    assert np.abs(resize_image(stripes, (100, 100)).astype(int) - 85).max() < 20


def test_each_epoch_samples_each_image_once_in_a_new_order(squares):
    batch_sampler = TrainingBatches(squares, make_tiny_settings(), 1).source_batch_sampler
    epochs = [
        np.concatenate(
            [
                batch_sampler.get_batch_indices(4 * epoch_index + step_in_epoch)
                for step_in_epoch in range(4)
            ]
        )
        for epoch_index in range(2)
    ]
    assert [sorted(epoch) for epoch in epochs] == [list(range(8))] * 2
    assert list(epochs[0]) != list(epochs[1])


def test_images_of_a_rare_class_are_repeated(squares):
    labels = np.zeros(16, np.int64)
    labels[[0, 2]] = 1  # in 2 images against 8, so sqrt(8 / 2) times as often
    batch_sampler = TrainingBatches(
        replace(squares, labels=labels), make_tiny_settings(), 1
    ).source_batch_sampler
    image_counts = Counter(
        np.concatenate([batch_sampler.get_batch_indices(step) for step in range(5)]).tolist()
    )
    assert [image_counts[index] for index in range(8)] == [2, 2, 1, 1, 1, 1, 1, 1]


def test_a_batch_may_be_larger_than_the_dataset(squares):
    assert (
        len(TrainingBatches(squares, make_tiny_settings(train__batch_size=20), 1).build_samples(3))
        == 20
    )


def test_second_view_shares_geometry_and_does_not_change_the_first(squares):
    settings = make_tiny_settings(views__corruptions="jpeg_compression", views__severities="1")
    one_view, two_views = (
        TrainingBatches(squares, settings, view_count)[0][0] for view_count in (1, 2)
    )
    clean, corrupted = two_views.pixels.images.float().chunk(2)
    assert torch.equal(one_view.pixels.images, clean.byte())
    assert torch.equal(one_view.boxes_xyxy, two_views.boxes_xyxy)
    assert 0 < (clean - corrupted).abs().mean() < 12


def test_workers_give_identical_batches_and_steps_are_distinct(squares):
    batches = TrainingBatches(squares, make_tiny_settings(views__corruptions="impulse_noise"), 2)
    with prefetch_items(batches, range(8), 2, False) as iterator:
        prefetched = [batch.pixels.images for (batch,) in iterator]
    sequential = [batches[step][0].pixels.images for step in range(8)]
    assert all(map(torch.equal, sequential, prefetched, strict=True))
    assert len({row.numpy().tobytes() for batch in prefetched for row in batch[2:]}) == 16


def test_crowd_and_difficult_boxes_become_ignored_regions(squares):
    odd_mask = np.arange(16) % 2 == 1
    for flagged_dataset in (replace(squares, crowd=odd_mask), replace(squares, difficult=odd_mask)):
        ground_truth = TrainingBatches(flagged_dataset, make_tiny_settings(input__zoom=1), 1)[0][
            0
        ].truth[0]
        assert (ground_truth.labels.tolist(), len(ground_truth.ignored_xyxy)) == ([0], 1)


def test_missing_image_in_worker_raises_input_error_without_traceback(squares):
    for index in range(8):
        squares.get_image_path(index).unlink()
    prefetch_context = prefetch_items(
        TrainingBatches(squares, make_tiny_settings(), 1), range(2), 1, False
    )
    with pytest.raises(InputError, match=r"\.png") as error_info, prefetch_context as batches:
        list(batches)
    assert "Traceback" not in str(error_info.value)


def test_histogram_matching_matches_ranks_per_channel():
    image = np.array([[[0, 9, 5], [100, 8, 5], [200, 7, 5], [250, 6, 5]]], np.uint8)
    target_image = np.array([[[4, 10, 1], [3, 20, 2]], [[2, 30, 2], [1, 40, 255]]], np.uint8)
    expected = [[[1, 40, 2], [2, 30, 2], [3, 20, 2], [4, 10, 2]]]
    assert (
        match_histograms(
            image, compute_histograms(image), compute_histograms(target_image)
        ).tolist()
        == expected
    )
    for seed in range(5):
        image = np.random.default_rng(seed).integers(0, 256, (9, 7, 3), np.uint8)
        assert np.array_equal(
            match_histograms(image, compute_histograms(image), 3 * compute_histograms(image)), image
        )


@pytest.mark.parametrize("bank", [0, 2])
def test_fraction_of_source_images_is_matched_to_target_histograms(squares, tmp_path, bank):
    target = load_dataset(write_squares_dataset(tmp_path / "target", 2), "train")
    for index in range(2):
        PIL.Image.new("RGB", (40, 30), (1, 2, 30 + index)).save(target.get_image_path(index))
    settings = make_tiny_settings(views__target_colours=0.25, views__bank=bank)

    def collect_views(*target_datasets):
        batches = TrainingBatches(squares, settings, 1, target_datasets)
        return [sample.views[0] for step in range(60) for sample in batches.build_samples(step)]

    pairs = list(zip(collect_views(), collect_views(target), strict=True))
    changed = [matched for original, matched in pairs if not np.array_equal(original, matched)]
    assert len(changed) / len(pairs) == pytest.approx(0.25, abs=0.1)
    colors = np.unique(np.concatenate([view.reshape(-1, 3) for view in changed]), axis=0)
    assert colors.tolist() == [[1, 2, 30], [1, 2, 31]]


@pytest.mark.skipif(os.name != "posix", reason="sends SIGKILL")
@pytest.mark.parametrize("error_type", [RuntimeError, ConnectionResetError, EOFError, InputError])
def test_killed_worker_raises_run_error_for_any_exception_type(error_type):
    def load_and_raise(killed):
        with prefetch_items(defaultdict(os.getpid), range(1), 1, False) as iterator:
            worker_pid = next(iterator)
            try:
                if killed:
                    os.kill(worker_pid, signal.SIGKILL)
                    time.sleep(0.5)  # for a forked worker, torch's signal handler raises here
            finally:
                raise error_type("something else")

    with pytest.raises(RunError, match=r"train\.workers=0"):
        load_and_raise(killed=True)
    with pytest.raises(error_type, match="something else"):
        load_and_raise(killed=False)


def test_masks_are_transformed_with_the_image(squares):
    settings = make_tiny_settings("mask-rcnn", input__short_side=128, train__batch_size=8)
    (batch,) = TrainingBatches(squares, settings, 1)[0]
    for image, ground_truth in zip(batch.pixels.images, batch.truth, strict=True):
        for mask, label in zip(ground_truth.masks.bool(), ground_truth.labels, strict=True):
            color_region = image[2 * label] > 172
            assert (mask & color_region).sum() / (mask | color_region).sum() > 0.9


def test_targets_are_sampled_from_every_dataset_without_changing_source_batches(squares, tmp_path):
    target_directories = [
        write_squares_dataset(tmp_path / str(brightness), 2, brightness=brightness).parent
        for brightness in (0.2, 0.6)
    ]
    targets = [load_dataset(directory, "unlabelled") for directory in target_directories]
    settings = make_tiny_settings(train__batch_size=4, input__zoom=1)
    (adapted,), (source_only,) = (
        TrainingBatches(squares, settings, 1, target_sets)[0] for target_sets in (targets, ())
    )
    assert torch.equal(adapted.pixels.images, source_only.pixels.images)
    mean_intensities = adapted.target.images.float().mean((1, 2, 3)).sort().values
    assert mean_intensities.tolist() == pytest.approx([24, 24, 72, 72], abs=4)


def test_noise_on_a_large_image_is_preserved_after_resizing(tmp_path):
    large_dataset = load_dataset(write_squares_dataset(tmp_path, 1, size_hw=(1280, 1280)), "train")

    def measure_noise(**changes):
        settings = make_tiny_settings(
            views__corruptions="gaussian_noise", views__severities="5", **changes
        )
        clean, corrupted = TrainingBatches(large_dataset, settings, 2).build_samples(0)[0].views
        return np.median(np.abs(np.diff(clean.astype(int) - corrupted, axis=0)))

    assert measure_noise() > 3 * measure_noise(views__max_scale=100)
