"""Synthetic images with photograph-like texture, and video frames generated from them."""

import json

import cv2
import numpy as np
import PIL.Image


def generate_textured_image(seed, height=96, width=128):
    """Generate an RGB image of multi-scale noise that is uncorrelated with other seeds."""
    rng = np.random.default_rng(seed)
    layers = [
        cv2.resize(
            rng.normal(size=(height // cell_size, width // cell_size, 3)),
            (width, height),
            interpolation=2,
        )
        for cell_size in (32, 16, 8)
    ]
    return (128 + 25 * sum(layers)).clip(0, 255).astype(np.uint8)


def generate_camera_motion_frames(image, frame_count, rng):
    """Yield frames that pan, rotate and zoom over `image`, with flicker and sensor noise."""
    height, width = image.shape[:2]
    pan_angle = rng.uniform(0, 2 * np.pi)
    for step in np.arange(frame_count) - frame_count // 2:
        transform = cv2.getRotationMatrix2D((width / 2, height / 2), step / 2, 1.2 + 0.02 * step)
        transform[:, 2] += (
            0.02 * step * np.array([width * np.cos(pan_angle), height * np.sin(pan_angle)])
        )
        frame = cv2.warpAffine(image, transform, (width, height)) * rng.uniform(0.85, 1.15)
        yield (frame + rng.normal(0, 3, frame.shape)).clip(0, 255).astype(np.uint8)


def write_frame_dataset(directory, frames, names=None, classes=None, videos=None, key="video"):
    """Write `frames` and a COCO file for them to `directory`, and return the file's path.

    `classes` holds each frame's class names; by default each frame has one car. `videos` holds each
    frame's video name, which is stored under `key` in its image record.
    """
    directory.mkdir(parents=True, exist_ok=True)
    frames = list(frames)
    names = names or [f"{index}.jpg" for index in range(len(frames))]
    classes = classes or [["car"]] * len(frames)
    class_names = sorted({name for frame_classes in classes for name in frame_classes})
    images = [{"id": index, "file_name": name} for index, name in enumerate(names)]
    for frame, name in zip(frames, names, strict=True):
        PIL.Image.fromarray(frame).save(directory / name)
    for image, video in zip(images, videos or [], strict=False):
        image[key] = video
    annotations = [
        {"image_id": index, "category_id": class_names.index(name), "bbox": [8, 8, 30, 20]}
        for index, frame_classes in enumerate(classes)
        for name in frame_classes
    ]
    categories = [{"id": category_id, "name": name} for category_id, name in enumerate(class_names)]
    path = directory / "labels.json"
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return path
