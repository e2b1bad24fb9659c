import re
from pathlib import Path

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save_file

from divalign_cli.detectors.backbones.timm_models import PINNED_REVISIONS, create_timm_model
from divalign_cli.errors import InputError
from divalign_cli.settings import ModelSettings

MOBILENET = "mobilenetv4_conv_small.e2400_r224_in1k"


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Use an empty hub cache, and return the (repository, revision) of each attempted download."""
    attempts = []

    def reject_download(repo_id, revision, **_):
        attempts.append((repo_id, revision))
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(timm.models._hub, "hf_hub_download", reject_download)
    return attempts


def write_cached_weights(cache_directory, name, revision):
    """Save random weights as the hub client caches them, with `main` at `revision`."""
    repository_directory = cache_directory / f"models--timm--{name}"
    for subdirectory in ("refs", f"snapshots/{revision}"):
        (repository_directory / subdirectory).mkdir(parents=True)
    (repository_directory / "refs/main").write_text(revision)
    weights = timm.create_model(name).state_dict()
    save_file(weights, repository_directory / "snapshots" / revision / "model.safetensors")
    return weights


@pytest.mark.parametrize("name", [MOBILENET, "test_resnet.r160_in1k"], ids=["pinned", "unpinned"])
def test_cached_weights_load_without_request(downloads, tmp_path, name):
    weights = write_cached_weights(tmp_path, name, PINNED_REVISIONS.get(f"timm/{name}", "a" * 40))
    model = create_timm_model(ModelSettings.model_construct(backbone=name), load_pretrained=True)
    torch.testing.assert_close(model.state_dict(), weights)
    assert downloads == []


def test_pinned_revision_is_downloaded_instead_of_another_cached_one(downloads, tmp_path):
    write_cached_weights(tmp_path, MOBILENET, "a" * 40)
    with pytest.raises(InputError, match="no network"):
        create_timm_model(ModelSettings.model_construct(backbone=MOBILENET), load_pretrained=True)
    assert downloads == [(f"timm/{MOBILENET}", "331fb803779522b685cf942e15f914fb6741c1eb")]


def test_preset_backbones_are_pinned():
    text = "".join(path.read_text() for path in Path(__file__).parents[2].glob("presets/*.toml"))
    repositories = {f"timm/{name}" for name in re.findall(r'"(\w+\.\w*(?:in1k|lvd142m))"', text)}
    assert repositories - set(PINNED_REVISIONS) == {"timm/resnet101.tv_in1k"}
