"""The image embedding that a predictor returns with each image's detections."""

import numpy as np
import pytest
from synthetic_images import generate_textured_image
from tiny import FAMILIES, build_tiny_detector, make_predictor, make_tiny_settings


@pytest.mark.parametrize("family", FAMILIES)
def test_embedding_is_nearest_to_near_duplicate_and_independent_of_batch(family):
    settings = make_tiny_settings(family)
    predictor = make_predictor(build_tiny_detector(settings), settings.input)
    images = [
        generate_textured_image(0),
        generate_textured_image(1),
        generate_textured_image(2)[:, :120],
        generate_textured_image(0) + np.uint8(1),
    ]
    embeddings = np.stack([detections.embedding for detections in predictor.predict_images(images)])
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=1e-5)
    assert (embeddings[1:] @ embeddings[0]).argmax() == 2
    (unbatched_detections,) = predictor.predict_images(images[2:3])
    np.testing.assert_allclose(unbatched_detections.embedding, embeddings[2], atol=1e-5)


def test_tiled_image_embedding_is_close_to_tile_embeddings():
    settings = make_tiny_settings()
    input_settings = settings.input.model_copy(update={"source_side": 64})
    predictor = make_predictor(build_tiny_detector(settings), input_settings)
    red, blue = (np.full((64, 128, 3), color, np.uint8) for color in ((255, 0, 0), (0, 0, 255)))
    tiled_embedding, red_embedding, blue_embedding = (
        detections.embedding
        for detections in predictor.predict_images([np.tile(red, (3, 3, 1)), red, blue], 1.0)
    )
    assert tiled_embedding @ red_embedding > 0.99 > tiled_embedding @ blue_embedding
