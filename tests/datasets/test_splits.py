"""Validation splits: no leakage through videos or near-duplicates, and full class coverage."""

from dataclasses import replace

import cv2
import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_images import (
    generate_camera_motion_frames,
    generate_textured_image,
    write_frame_dataset,
)

from divalign_cli.datasets import load_dataset, read_image, split_dataset, warn_split_leakage
from divalign_cli.datasets.dataset import compute_offsets, select_box_rows, to_string_array
from divalign_cli.datasets.splits.grouping import build_image_graph
from divalign_cli.datasets.splits.holdout import InfeasibleSplitError
from divalign_cli.datasets.splits.manifest import SplitManifest
from divalign_cli.datasets.splits.nearest_neighbors import find_nearest_neighbors


def build_dataset(directory, frames, **options):
    return load_dataset(write_frame_dataset(directory, frames, **options), "train")


def get_val_indices(dataset, fraction=0.15, seed=0):
    """Return the indices of the held-out images, which equal their `image_ids`."""
    return split_dataset(dataset, fraction, seed)[1].image_ids.astype(int)


def generate_shuffled_names(count):
    return [f"{number}.jpg" for number in np.random.default_rng(0).permutation(count)]


@pytest.fixture(scope="module")
def unrelated_images(tmp_path_factory):
    return build_dataset(
        tmp_path_factory.mktemp("unrelated_images"), map(generate_textured_image, range(20))
    )


@pytest.mark.parametrize("key", ["video", "video_id", "group"])
def test_videos_annotated_in_coco_stay_in_one_split(key, tmp_path):
    videos = np.arange(20) % 5
    dataset = build_dataset(
        tmp_path, map(generate_textured_image, range(20)), videos=videos.tolist(), key=key
    )
    assert sorted(np.bincount(videos[get_val_indices(dataset, 0.2)], minlength=5)) == [
        0,
        0,
        0,
        0,
        4,
    ]


@pytest.mark.parametrize("column", ["video", "Clip ID", "group"])
def test_videos_annotated_in_csv_stay_in_one_split(column, tmp_path):
    write_frame_dataset(tmp_path, map(generate_textured_image, range(20))).unlink()
    rows = [f"{index}.jpg,car,8,8,30,20,v{index % 5}" for index in range(20)]
    (tmp_path / "t.csv").write_text("\n".join([f"image,class,x1,y1,x2,y2,{column}", *rows]))
    train, val = split_dataset(load_dataset(tmp_path, "train"), 0.2, 0)
    assert (len(val), len(set(val.videos)), len(set(train.videos))) == (4, 1, 4)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("source", ["synthetic", "roads"])
def test_inferred_video_groups_match_annotated_groups(source, shuffled, tmp_path, request):
    rng = np.random.default_rng(0)
    base_images = map(generate_textured_image, range(20))
    if source == "roads":
        roads = load_dataset(
            request.getfixturevalue("shared_data") / "roads/sunny/train.json",
            "train",
            check_images=False,
        )
        base_images = (
            read_image(roads.get_image_path(index)) for index in rng.choice(len(roads), 20, False)
        )
    frames = [
        frame
        for base_image in base_images
        for frame in generate_camera_motion_frames(base_image, 5, rng)
    ]
    dataset = build_dataset(
        tmp_path, frames, names=generate_shuffled_names(100) if shuffled else None
    )
    videos = np.arange(100) // 5
    np.testing.assert_array_equal(build_image_graph(dataset).compute_group_ids(), videos)
    named_dataset = replace(dataset, videos=to_string_array(list(map(str, videos))))
    np.testing.assert_array_equal(get_val_indices(dataset), get_val_indices(named_dataset))
    assert len(get_val_indices(dataset)) == 15


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda image: cv2.resize(image, (300, 180)), id="resized"),
        pytest.param(lambda image: image[:, ::-1], id="mirrored"),
        pytest.param(lambda image: image // 3, id="dark"),
        pytest.param(lambda image: image[5:, :-7], id="cropped"),
        pytest.param(lambda image: cv2.GaussianBlur(image, (0, 0), 1.5), id="blurred"),
        pytest.param(lambda image: np.pad(image, [(16, 16), (0, 0), (0, 0)]), id="letterboxed"),
    ],
)
def test_warns_about_near_duplicates_across_user_splits(
    transform, unrelated_images, tmp_path, caplog
):
    val = build_dataset(
        tmp_path,
        [
            generate_textured_image(50),
            transform(generate_textured_image(7)),
            generate_textured_image(51),
        ],
    )
    warn_split_leakage({"val": val, "train": unrelated_images})
    assert '"val" shares 1 image with "train" (first: 1.jpg and 7.jpg)' in caplog.text


def test_letterboxed_and_blank_images_are_not_near_duplicates(tmp_path):
    letterboxed = [
        np.pad(generate_textured_image(seed), [(32, 32), (0, 0), (0, 0)]) for seed in range(12)
    ]
    blank = [np.full((96, 128, 3), grey_level, np.uint8) for grey_level in (0, 90, 255)]
    assert build_image_graph(
        build_dataset(tmp_path, letterboxed + blank)
    ).compute_group_ids().tolist() == list(range(15))


def test_bursts_of_one_scene_form_one_group(tmp_path):
    rng = np.random.default_rng(0)
    views = list(generate_camera_motion_frames(generate_textured_image(0), 2, rng))
    frames = [cv2.add(view, (step, step, step, 0)) for view in views for step in range(8)]
    names = [f"{letter}.png" for letter in "abcdefghijklmnop"]
    assert (
        not build_image_graph(build_dataset(tmp_path, frames, names=names))
        .compute_group_ids()
        .any()
    )


@pytest.mark.parametrize("name_scheme", ["numbered", "shuffled", "named"])
def test_long_video_is_split_into_contiguous_segments(name_scheme, tmp_path):
    panorama = generate_textured_image(0, 96, 704)
    dataset = build_dataset(
        tmp_path,
        (panorama[:, 7 * step : 7 * step + 128] for step in range(80)),
        names=generate_shuffled_names(80) if name_scheme == "shuffled" else None,
        videos=["drive"] * 80 if name_scheme == "named" else None,
    )
    for seed in range(3):
        frames = get_val_indices(dataset, seed=seed)
        assert 9 <= len(frames) <= 15
        assert (np.diff(frames) == 1).all()


def test_occluded_frames_stay_with_their_video(tmp_path):
    frames = [cv2.add(generate_textured_image(0), (step, step, step, 0)) for step in range(40)]
    for step in (5, 6, 17, 30):
        frames[step][:, :100] = generate_textured_image(step)[:, :100]
    assert (np.diff(get_val_indices(build_dataset(tmp_path, frames))) == 1).all()


def test_two_videos_are_segmented_only_if_their_classes_differ(tmp_path):
    videos = ["a"] * 12 + ["b"] * 8
    dataset = build_dataset(
        tmp_path / "same", map(generate_textured_image, range(20)), videos=videos
    )
    assert get_val_indices(dataset).tolist() == list(range(12, 20))
    dataset = build_dataset(
        tmp_path / "distinct",
        map(generate_textured_image, range(20)),
        videos=videos,
        classes=[[video] for video in videos],
    )
    assert [set(split.labels) for split in split_dataset(dataset, 0.15, 0)] == [{0, 1}] * 2


def test_rare_classes_are_assigned_to_train_before_val(tmp_path, caplog):
    classes = [["car", "tram"], ["bus"], ["bus"], ["car"], ["car"], *[[]] * 15]
    dataset = build_dataset(tmp_path, map(generate_textured_image, range(20)), classes=classes)
    for seed in range(10):
        caplog.clear()
        train, val = split_dataset(dataset, 0.15, seed)
        assert (set(train.labels), set(val.labels), len(val)) == ({0, 1, 2}, {0, 1}, 3)
        assert "`val` has no tram," in caplog.text


@given(st.lists(st.sets(st.integers(0, 3)), min_size=20, max_size=20), st.integers(0, 99))
def test_training_keeps_every_class_and_val_has_an_object(unrelated_images, labels_per_image, seed):
    labels = np.array(
        [label for image_labels in labels_per_image for label in image_labels], np.int64
    )
    dataset = select_box_rows(
        unrelated_images,
        np.zeros(len(labels), int),
        compute_offsets(list(map(len, labels_per_image))),
    )
    dataset = replace(dataset, labels=labels, classes=tuple("abcd"))
    class_counts = np.bincount(labels, minlength=4)
    if len(labels) and not any(
        image_labels and class_counts[list(image_labels)].min() > 1
        for image_labels in labels_per_image
    ):
        with pytest.raises(InfeasibleSplitError, match="training needs every group"):
            split_dataset(dataset, 0.2, seed)
        return
    train, val = split_dataset(dataset, 0.2, seed)
    assert sorted([*train.file_names, *val.file_names]) == sorted(dataset.file_names)
    assert (set(train.labels), bool(len(val.labels))) == (set(labels), bool(len(labels)))
    assert 1 <= len(val) <= 6


def test_manifest_matches_reencoded_images_but_not_adjacent_frames(tmp_path):
    rng = np.random.default_rng(0)
    frames = [
        frame
        for seed in range(6)
        for frame in list(generate_camera_motion_frames(generate_textured_image(seed), 5, rng))[::2]
    ]
    manifest = SplitManifest.from_datasets(
        build_dataset(tmp_path / "a", frames[0::3]), build_dataset(tmp_path / "b", frames[1::3])
    )
    resized_frames = (np.asarray(PIL.Image.fromarray(image).resize((100, 80))) for image in frames)
    matches = manifest.match_images(
        build_dataset(tmp_path / "export", resized_frames, names=generate_shuffled_names(18))
    )
    assert matches.train_mask.tolist() == [True, False, False] * 6
    assert matches.val_entry_indices.tolist() == [
        index for entry in range(6) for index in (-1, entry, -1)
    ]


@pytest.mark.parametrize("reference_count", [2, 300, 5000])
def test_nearest_neighbors_match_brute_force_search(reference_count):
    rng = np.random.default_rng(0)
    references = rng.normal(size=(reference_count, 36))
    references /= np.linalg.norm(references, axis=1, keepdims=True)
    queries = references[:300] + rng.normal(0, 0.04, references[:300].shape)
    neighbors, _ = find_nearest_neighbors(queries, references, 3)
    expected = np.argsort(-queries @ references.T, axis=1)[:, :3]
    if reference_count <= 300:
        assert neighbors.tolist() == [[*row, -1][:3] for row in expected.tolist()]
    assert np.mean(neighbors[:, 0] == expected[:, 0]) > 0.98
    assert all(len(set(row)) == 3 for row in neighbors.tolist())
