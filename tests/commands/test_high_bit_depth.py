"""16-bit thermal frames give the same results as their 8-bit conversions, in every command."""

import json

import numpy as np
from synthetic_images import generate_textured_image, write_frame_dataset
from tiny import TINY_OVERRIDES, has_same_weights

from divalign_cli import load, predict, train
from divalign_cli.engine.evaluation.domains import load_evaluation_input

BLACK_LEVEL, WHITE_LEVEL = 29_000, 29_000 + 4 * 240


def test_value_range_applies_to_training_evaluation_and_prediction(tmp_path):
    raw_frames = [
        (BLACK_LEVEL + 4 * generate_textured_image(seed)[..., 0].clip(20, 220).astype(np.uint16))
        for seed in range(4)
    ]
    converted_frames = [
        np.floor((frame - BLACK_LEVEL) * np.float32(255 / 960) + 0.5).astype(np.uint8)
        for frame in raw_frames
    ]
    names = [f"{index}.png" for index in range(4)]
    overrides = TINY_OVERRIDES | {"train.steps": 1, "model.score_floor": 0}
    runs, directories = [], [tmp_path / "raw", tmp_path / "converted"]
    for frames, directory in zip((raw_frames, converted_frames), directories, strict=True):
        source = write_frame_dataset(directory, frames, names)
        runs.append(
            train(
                "small-fcos", train=source, overrides=overrides, out=directory.with_suffix(".run")
            ).run
        )
    assert [load(run).settings.input.value_range for run in runs] == [
        [BLACK_LEVEL, WHITE_LEVEL],
        [],
    ]
    assert has_same_weights(*runs)

    def collect_scores(run, directory):
        evaluated = (
            load_evaluation_input(run, raw=True, read_options=None, device="cpu")
            .domains["val"]
            .detections
        )
        (predicted,) = load(run).predict([directory / "0.png"], threshold=0)
        results_path = predict(
            directory / "1.png", run, out=directory.with_suffix(".out"), threshold=0
        ).results
        written_scores = [row["score"] for row in json.loads(results_path.read_text())]
        assert min(len(evaluated.scores), len(predicted.scores), len(written_scores)) > 0
        return evaluated.scores.tolist(), predicted.scores.tolist(), written_scores

    assert collect_scores(runs[0], directories[0]) == collect_scores(runs[1], directories[1])
