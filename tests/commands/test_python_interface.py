"""`load(run).predict` with other libraries' images and detections."""

import re
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import supervision as sv
from video_files import write_video

from divalign_cli import InputError, load, read_image
from divalign_cli.engine.inference.masks import paste_masks
from divalign_cli.media.images import from_pillow
from divalign_cli.structures import Detections

DEPLOY_PAGE = Path(__file__).parents[2] / "docs/deploy.md"


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.jpg", "RGB"), ("a.jpg", "CMYK"), ("a.tif", "RGB")]
    + [("a.png", mode) for mode in ("RGBA", "P", "L", "1", "I;16")],
)
def test_from_pillow_matches_read_image(tmp_path, squares, name, mode, is_loaded):
    exif, path = PIL.Image.Exif(), tmp_path / name
    exif[0x0112] = 6
    pil_image = PIL.Image.open(squares["val"].with_name("0.png"))
    pil_image = pil_image.convert("L" if mode == "I;16" else mode).convert(mode)
    pil_image.save(path, exif=exif, **({"transparency": 0} if mode == "P" else {}))
    with PIL.Image.open(path) as image_file:
        if is_loaded:
            image_file.load()
        pixels = from_pillow(image_file, (0, 300))
        assert ("transparency" in image_file.info) == (mode == "P")
    assert pixels.shape == (96, 64, 3)
    assert np.array_equal(pixels, read_image(path, (0, 300)))


def test_predict_accepts_mixed_pil_images_arrays_and_paths(run, squares, tmp_path):
    model, path = load(run), squares["val"].with_name("0.png")
    pil_image = PIL.Image.fromarray(read_image(path))
    first, *others = model.predict([pil_image, read_image(path), path])
    assert len(first.scores)
    for other in others:
        assert other.boxes_xyxy == pytest.approx(first.boxes_xyxy, abs=1e-3)
    with pytest.raises(InputError, match=r"predict\(\[image\]\)"):
        model.predict(pil_image)
    (tmp_path / "cut.png").write_bytes(path.read_bytes()[:500])
    with (
        PIL.Image.open(tmp_path / "cut.png") as truncated_image,
        pytest.raises(InputError, match="trunc"),
    ):
        model.predict([truncated_image])


@pytest.mark.parametrize("count", [0, 2])
def test_to_supervision_converts_boxes_scores_names_and_masks(count):
    boxes = np.array([[0, 0, 4, 2], [2, 3, 5, 8]], np.float32)
    masks = paste_masks(np.ones((2, 28, 28), np.float32), boxes, (8, 6))
    detections = Detections(boxes, np.array([0.9, 0.4]), np.array([1, 0]), masks)[:count]
    converted = detections.to_supervision(["car", "bus"])
    assert converted.area.tolist() == converted.box_area.tolist() == [8, 15][:count]
    assert converted.confidence.tolist() == [0.9, 0.4][:count]
    assert converted.class_id.tolist() == [1, 0][:count]
    assert list(converted["class_name"]) == ["bus", "car"][:count]
    sv.LabelAnnotator().annotate(np.zeros((8, 6, 3), np.uint8), converted)


def test_documented_python_examples_run(cli, run, squares, capsys):
    run.rename("runs/night")
    image = read_image(squares["val"].with_name("0.png"))
    PIL.Image.fromarray(image).save("street.jpg", quality=95)
    write_video("gate.mp4", [image] * 6)
    section = DEPLOY_PAGE.read_text().partition("## In Python")[2].partition("\n## ")[0]
    exec("".join(re.findall(r"```python\n(.*?)```", section, re.S)), namespace := {})
    assert set(namespace["detections"]["class_name"]) == {"red", "blue"}
    assert (read_image("annotated.png") != read_image("street.jpg")).any()
    assert len(capsys.readouterr().out.splitlines()) == 2
