"""Validate timm model names, and create the models."""

import logging
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import try_to_load_from_cache
from timm.models import is_model_in_modules

from divalign_cli.errors import InputError, format_suggestion
from divalign_cli.settings import ModelSettings

# The commit of each hub repository that a preset uses. Other repositories are read from `main`.
PINNED_REVISIONS = {
    "timm/mobilenetv4_conv_small.e2400_r224_in1k": "331fb803779522b685cf942e15f914fb6741c1eb",
    "timm/resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    "timm/vit_base_patch14_dinov2.lvd142m": "4685c99dabffe5affac90bd99dbffd25801ae58d",
    "timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
}


def validate_backbone_name(name: str) -> None:
    """Raise `InputError` if timm has no model or weights called `name`. Loads nothing."""
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        hint = format_suggestion(architecture, timm.list_models(), max_listed_names=0)
        raise InputError(f'model.backbone: timm has no model "{architecture}". {hint}'.strip())
    pretrained_names = timm.list_pretrained(f"{architecture}.*")
    if tag and name not in pretrained_names:
        raise InputError(
            f'model.backbone: timm has no weights "{name}". '
            f"{format_suggestion(name, pretrained_names)}"
        )


def is_plain_transformer(name: str) -> bool:
    return is_model_in_modules(name, ["vision_transformer", "deit", "eva"])


def create_timm_model(settings: ModelSettings, load_pretrained: bool, **options: Any) -> Any:
    """Call `timm.create_model`, converting failures to an `InputError` with advice."""
    name, pretrained = settings.backbone, load_pretrained and settings.pretrained
    validate_backbone_name(name)
    if pretrained and (weights_file := settings.backbone_weights):
        if not Path(weights_file).is_file():
            raise InputError(f"model.backbone_weights: there is no file {weights_file}.")
        options["pretrained_cfg_overlay"] = {"file": weights_file}
    elif pretrained:
        options["pretrained_cfg_overlay"] = _locate_hub_weights(name)
    # timm warns that the classifier's weights are unused, which is expected for a backbone.
    logging.getLogger("timm.models._builder").setLevel(logging.ERROR)
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # the hub, its HTTP client and the file readers share no base class
        cause = str(error).strip().partition("\n")[0]
        if not pretrained:
            raise InputError(f"model.backbone: {name} gives no feature maps: {cause}") from error
        raise InputError(
            f"The weights of {name} could not be loaded from "
            f"{settings.backbone_weights or 'the Hugging Face hub'}: {cause}\n"
            f"Check the connection, or download model.safetensors of huggingface.co/timm/{name} "
            "elsewhere and pass --set model.backbone_weights=FILE. "
            "To train from scratch, pass --set model.pretrained=false."
        ) from error


def _locate_hub_weights(name: str) -> dict[str, Any]:
    """Return timm's config overrides for the cached weights of `name`, else for their download.

    Given a repository, timm sends a request to the hub even if the file is cached.
    """
    config = timm.get_pretrained_cfg(name)
    if config is None or not config.hf_hub_id:
        return {}
    repository, _, revision = config.hf_hub_id.partition("@")
    revision = revision or PINNED_REVISIONS.get(repository, "main")
    file_name = config.hf_hub_filename or "pytorch_model.bin"
    safetensors_name = file_name.replace("pytorch_", "").replace(".bin", ".safetensors")
    for candidate_name in (safetensors_name, file_name):  # timm's order of preference
        path = try_to_load_from_cache(repository, candidate_name, revision=revision)
        if isinstance(path, str):
            # `custom_load=True` describes the file at `config.url`; only "hf" applies to the hub's.
            return {"file": path, "custom_load": config.custom_load == "hf"}
    return {"hf_hub_id": f"{repository}@{revision}"}
