import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny import build_tiny_detector, make_noise_images, make_predictor, make_tiny_settings

from divalign_cli.runtime.thread_pool import map_in_threads


@pytest.fixture
def thread_count(request):
    original_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(original_count)


@pytest.mark.parametrize(
    ("thread_count", "expected_counts"),
    [(1, [1]), (2, [1, 1]), (7, [2, 2, 2])],
    indirect=["thread_count"],
)
def test_workers_divide_torch_threads_and_restore_count(thread_count, expected_counts):
    barrier = threading.Barrier(len(expected_counts), timeout=60)

    def report_thread_count(item):
        barrier.wait()
        return item, torch.get_num_threads()

    items, observed_counts = zip(
        *map_in_threads(report_thread_count, range(2 * len(expected_counts))), strict=True
    )
    assert list(items) == list(range(2 * len(expected_counts)))
    assert sorted(observed_counts) == sorted(2 * expected_counts)
    with ThreadPoolExecutor(1) as new_pool:
        assert (
            new_pool.submit(torch.get_num_threads).result()
            == torch.get_num_threads()
            == thread_count
        )


@pytest.mark.parametrize("thread_count", [2], indirect=True)
def test_exception_cancels_pending_items(thread_count):
    started_items = []

    def compute_reciprocal(item):
        started_items.append(item)
        threading.Event().wait(0.01)
        return 1 / item

    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(compute_reciprocal, range(2000)))
    assert len(started_items) < 2000


@pytest.mark.parametrize("thread_count", [2], indirect=True)
@pytest.mark.parametrize("family", ["fcos", "mask-rcnn"])
def test_batched_detections_match_single_image_detections(thread_count, family):
    settings = make_tiny_settings(family, model__pretrained=True, model__score_floor=0.0)
    predictor = make_predictor(build_tiny_detector(settings), settings.input)
    images = [image for width in (64, 96, 128) for image in make_noise_images(2, 64, width)][::-1]
    for image, detections in zip(images, predictor.predict_images(images), strict=True):
        (expected_detections,) = predictor.predict_images([image])
        assert len(expected_detections) >= 5
        assert detections.scores[:5] == pytest.approx(expected_detections.scores[:5], abs=1e-5)
