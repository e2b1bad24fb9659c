"""Plain vision transformers, which output one token map instead of a feature pyramid."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from divalign_cli.detectors.backbones.base import Backbone, StageHook, pad_to_size
from divalign_cli.detectors.backbones.feature_cache import FeatureCache
from divalign_cli.detectors.backbones.timm_models import create_timm_model
from divalign_cli.detectors.ops.frozen_linear import FrozenLinear
from divalign_cli.detectors.ops.layer_replacement import replace_layers
from divalign_cli.errors import InputError
from divalign_cli.runtime.files import get_cache_directory
from divalign_cli.settings import ModelSettings
from divalign_cli.structures.image_batch import TOKEN_STRIDE, ImageBatch, ceil_divide

_BYTES_PER_CHANNEL = 80  # fp32 activations saved for backward, per token and trainable block
# Excludes cuDNN, which recompiles for each new token count: 80 ms per image when sizes vary.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TransformerBackbone(Backbone):
    """A timm vision transformer, as one stage at stride 16.

    Each image is processed at its own size. Otherwise attention to the padding would make every
    token depend on the sizes of the other images in the batch.
    """

    def __init__(self, settings: ModelSettings, *, load_pretrained: bool) -> None:
        super().__init__(settings, load_pretrained=load_pretrained)
        if settings.has_backbone_box_head:
            raise InputError('model.rcnn.head = "backbone" needs a convolutional network.')
        model = create_timm_model(settings, load_pretrained, num_classes=0, dynamic_img_size=True)
        self._set_input_statistics(model.pretrained_cfg)
        self.stages = nn.ModuleDict(
            {str(TOKEN_STRIDE): nn.Sequential(_IntermediateTokens(model, settings.taps))}
        )
        self._probe_and_freeze(lambda images: {TOKEN_STRIDE: self._run_transformer(images)})
        self.is_frozen = self.has_cacheable_features(settings)
        self.feature_cache: FeatureCache | None = None
        if self.is_frozen:
            linear_layers = [layer for layer in self.modules() if type(layer) is nn.Linear]
            replace_layers(self, {layer: FrozenLinear(layer) for layer in linear_layers})

    @classmethod
    def has_cacheable_features(cls, settings: ModelSettings) -> bool:
        return settings.pretrained and (settings.frozen_stride or 0) >= TOKEN_STRIDE

    @classmethod
    def supports_crop_training(cls, settings: ModelSettings) -> bool:
        return False

    @classmethod
    def estimate_training_bytes_per_pixel(cls, settings: ModelSettings) -> int:
        if cls.has_cacheable_features(settings):
            return 300
        with torch.device("meta"):
            model = create_timm_model(settings, load_pretrained=False)
        bytes_per_token = _BYTES_PER_CHANNEL * model.embed_dim * len(model.blocks)
        return max(
            bytes_per_token // TOKEN_STRIDE**2, super().estimate_training_bytes_per_pixel(settings)
        )

    def enable_feature_cache(self, budget_bytes: float, precision: torch.dtype) -> None:
        if not self.is_frozen:
            return
        settings_json = self.settings.model_dump_json(include={"backbone", "taps", "standardise"})
        digest = hashlib.sha256()
        for tensor in (self.mean, self.std, *self.stages.state_dict().values()):
            digest.update(tensor.cpu().contiguous().numpy().data)
        weights_hash = digest.hexdigest()[:32]
        network_key = (
            f"{settings_json} {weights_hash} {self.mean.device.type} {precision} "
            f"{torch.__version__}"
        )
        directory = get_cache_directory() / "features"
        self.feature_cache = FeatureCache(directory, network_key, budget_bytes)

    def forward(
        self, image_batch: ImageBatch, stage_hook: StageHook | None = None
    ) -> dict[int, Tensor]:
        token_maps = self._compute_tokens(image_batch)
        grid_hw = [side // TOKEN_STRIDE for side in image_batch.images.shape[2:]]
        padded_tokens = torch.zeros(
            (len(token_maps), *grid_hw, token_maps[0].shape[-1]), device=image_batch.images.device
        )
        for index, tokens in enumerate(token_maps):
            padded_tokens[index, : tokens.shape[0], : tokens.shape[1]] = tokens
        return {TOKEN_STRIDE: padded_tokens.permute(0, 3, 1, 2)}

    def forward_for_export(
        self, image_batch: ImageBatch, padded_hw: tuple[int, int]
    ) -> dict[int, Tensor]:
        rows, columns = (side // TOKEN_STRIDE for side in padded_hw)
        return {
            TOKEN_STRIDE: pad_to_size(self._compute_tokens_for_export(image_batch), rows, columns)
        }

    def _compute_tokens_for_export(self, image_batch: ImageBatch) -> Tensor:
        return self._run_transformer(
            self._normalize_for_export(image_batch, _round_up_to_patches(image_batch.sizes_hw[0]))
        )

    def _compute_tokens(self, image_batch: ImageBatch) -> list[Tensor]:
        """Return each image's (rows, columns, C) tokens, reading from the cache where possible."""
        sizes_hw, cache, paths = image_batch.sizes_hw, self.feature_cache, []
        if cache:
            paths = [
                cache.get_entry_path(image_batch.images[index, :, :height, :width])
                for index, (height, width) in enumerate(sizes_hw)
            ]
        token_maps = {
            index: cached
            for index, path in enumerate(paths)
            if cache and (cached := cache.read_entry(path)) is not None
        }
        token_maps = {
            index: tokens.to(image_batch.images.device) for index, tokens in token_maps.items()
        }

        indices_by_size = defaultdict(list)
        for index in set(range(len(sizes_hw))) - set(token_maps):
            # With a cache, process images singly: batch composition affects rounding, and the set
            # of cached images differs between runs.
            group_key = (*_round_up_to_patches(sizes_hw[index]), index if cache else 0)
            indices_by_size[group_key].append(index)
        for (height, width, _), indices in indices_by_size.items():
            images = torch.stack(
                [image_batch.images[index, :, :height, :width] for index in indices]
            )
            images = self._normalize_images(
                ImageBatch(images, [sizes_hw[index] for index in indices])
            )
            group_tokens = self._run_transformer(
                images.contiguous() if self.is_channels_first else images
            ).permute(0, 2, 3, 1)
            # Round to the cache's fp16, so that results are identical with and without a cache.
            for index, tokens in zip(
                indices, group_tokens.half() if self.is_frozen else group_tokens, strict=True
            ):
                token_maps[index] = tokens
                if cache:
                    cache.write_entry(paths[index], tokens)
        return [token_maps[index] for index in range(len(sizes_hw))]

    def _run_transformer(self, images: Tensor) -> Tensor:
        with sdpa_kernel(_ATTENTION_BACKENDS) if images.is_cuda else nullcontext():
            return self.stages[str(TOKEN_STRIDE)](images)


class _IntermediateTokens(nn.Module):
    """Concatenates the tokens of a timm transformer's blocks at the relative depths `taps`."""

    def __init__(self, model: Any, taps: Sequence[float]) -> None:
        super().__init__()
        self.blocks = sorted(
            {max(round(depth_fraction * len(model.blocks)), 1) - 1 for depth_fraction in taps}
        )
        model.prune_intermediate_layers(self.blocks)
        if model.patch_embed.patch_size != (TOKEN_STRIDE, TOKEN_STRIDE):  # DINOv2's is 14
            size_hw = tuple(count * TOKEN_STRIDE for count in model.patch_embed.grid_size)
            model.set_input_size(size_hw, (TOKEN_STRIDE, TOKEN_STRIDE))
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        intermediates = self.model.forward_intermediates(
            images, self.blocks, norm=True, output_fmt="NLC", intermediates_only=True
        )
        rows, columns = (side // TOKEN_STRIDE for side in images.shape[-2:])
        return torch.cat(intermediates, -1).unflatten(1, (rows, columns)).permute(0, 3, 1, 2)


def _round_up_to_patches(size_hw: tuple[int, int]) -> tuple[int, int]:
    height, width = (ceil_divide(side, TOKEN_STRIDE) * TOKEN_STRIDE for side in size_hw)
    return height, width
