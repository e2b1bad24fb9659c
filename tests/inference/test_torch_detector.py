"""`TorchDetector`'s accelerator pipeline, run on a CPU."""

import pytest
from tiny import CLASSES, build_tiny_detector, make_noise_images, make_tiny_settings

from divalign_cli.engine.inference.torch_detector import TorchDetector
from divalign_cli.structures.image_batch import ImageBatch

IMAGES = make_noise_images(5, 64, 96)


def build_torch_detector(family="fcos"):
    settings = make_tiny_settings(family, model__pretrained=True, model__score_floor=0.0)
    return TorchDetector(build_tiny_detector(settings).eval(), CLASSES)


def prepare_batch(indices):
    return ImageBatch.from_images([IMAGES[index] for index in indices])


@pytest.mark.parametrize("family", ["fcos", "mask-rcnn"])
@pytest.mark.parametrize("batches", [[], [[2]], [[4, 0], [1], [3, 2]]])
def test_pipelined_detections_match_single_image_detections(family, batches):
    detector, instances_by_index = build_torch_detector(family), {}

    def store_batch(indices, batch_instances):
        instances_by_index.update(zip(indices, batch_instances, strict=True))

    detector._run_pipelined(batches, prepare_batch, store_batch)
    assert instances_by_index.keys() == {index for indices in batches for index in indices}
    for index, instances in instances_by_index.items():
        (expected,) = detector.detect([IMAGES[index]], [1.0])
        assert len(expected) >= 5
        assert instances.scores[:5].tolist() == pytest.approx(expected.scores[:5], abs=1e-5)


def test_pipeline_propagates_errors_of_background_threads():
    def raise_memory_error(*arguments):
        raise MemoryError

    for callbacks in ((raise_memory_error, None), (prepare_batch, raise_memory_error)):
        with pytest.raises(MemoryError):
            build_torch_detector()._run_pipelined([[0], [1]], *callbacks)
