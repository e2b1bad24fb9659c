"""Hierarchical backbones, with one stage per stride: ResNet, MobileNet, ConvNeXt, VGG and Swin."""

from collections import defaultdict
from typing import Any

from timm.models import FeatureListNet, is_model_in_modules
from torch import Tensor, nn

from divalign_cli.detectors.backbones.base import (
    Backbone,
    StageHook,
    make_unsupported_backbone_error,
)
from divalign_cli.detectors.backbones.timm_models import create_timm_model
from divalign_cli.detectors.ops.batch_norm_fusion import fuse_batch_norm
from divalign_cli.detectors.ops.depthwise import FastDepthwiseConv2d
from divalign_cli.detectors.ops.layer_replacement import replace_layers
from divalign_cli.errors import InputError
from divalign_cli.settings import ModelSettings
from divalign_cli.structures.image_batch import ImageBatch


class ConvolutionalBackbone(Backbone):
    """A timm network split into stages, up to the largest of `settings.strides`."""

    def __init__(self, settings: ModelSettings, *, load_pretrained: bool) -> None:
        super().__init__(settings, load_pretrained=load_pretrained)
        name, hidden_layers = settings.backbone, []
        if is_model_in_modules(name, ["vgg"]):  # `features_only` would drop fc6 and fc7
            model = create_timm_model(settings, load_pretrained, num_classes=0)
            out_indices = tuple(range(len(model.feature_info)))
            stages_by_stride = _split_into_stages(
                FeatureListNet(model, out_indices, flatten_sequential=True), name
            )
            hidden_layers = [model.pre_logits]
        else:
            is_swin = is_model_in_modules(name, ["swin_transformer", "swin_transformer_v2"])
            options = {"strict_img_size": False} if is_swin else {}
            model = create_timm_model(settings, load_pretrained, features_only=True, **options)
            stages_by_stride = _split_into_stages(model, name)
        self._set_input_statistics(model.pretrained_cfg)
        self._uses_nhwc = getattr(model, "output_fmt", None) == "NHWC"  # as Swin's layers do

        if not set(settings.strides) <= set(stages_by_stride):
            raise InputError(
                f"model.strides: {name} has the strides {list(stages_by_stride)} only."
            )
        max_stride = settings.strides[-1]
        self.stages = nn.ModuleDict(
            {
                str(stride): stages_by_stride[stride]
                for stride in stages_by_stride
                if stride <= max_stride
            }
        )
        if settings.has_backbone_box_head:
            remaining_stages = [
                stages_by_stride[stride] for stride in stages_by_stride if stride > max_stride
            ]
            if not remaining_stages or self._uses_nhwc:
                raise InputError(
                    'model.rcnn.head = "backbone" needs a convolutional network with a stage '
                    f'after stride {max_stride}, which {name} is not. Use "mlp".'
                )
            self.rest = nn.Sequential(*remaining_stages, *hidden_layers)
        outputs = self._probe_and_freeze(self._run_stages)
        if settings.pretrained:
            fuse_batch_norm(self, outputs)
        replace_layers(
            self,
            {
                conv: FastDepthwiseConv2d.from_conv(conv)
                for conv in self.modules()
                if type(conv) is nn.Conv2d
            },
        )

    def forward(
        self, image_batch: ImageBatch, stage_hook: StageHook | None = None
    ) -> dict[int, Tensor]:
        images = self._normalize_images(image_batch)
        return self._run_stages(
            images.contiguous() if self.is_channels_first else images, stage_hook
        )

    def forward_for_export(
        self, image_batch: ImageBatch, padded_hw: tuple[int, int]
    ) -> dict[int, Tensor]:
        return self._run_stages(self._normalize_for_export(image_batch, padded_hw))

    def _run_stages(
        self, features: Tensor, stage_hook: StageHook | None = None
    ) -> dict[int, Tensor]:
        feature_maps = {}
        for name, stage in self.stages.items():
            features = stage(features)
            if self._uses_nhwc:
                features = features.permute(0, 3, 1, 2)
            if stage_hook:
                features = stage_hook(int(name), features)
            feature_maps[int(name)] = features
            if self._uses_nhwc:
                features = features.permute(0, 2, 3, 1)
        return feature_maps


def _split_into_stages(model: Any, name: str) -> dict[int, nn.Sequential]:
    """Split either of timm's two sequential feature extractors at each feature map output."""
    if isinstance(model, FeatureListNet):
        layers = list(model.values())
        ends = [list(model).index(layer) + 1 for layer in model.return_layers]
    elif hasattr(model, "conv_stem") and hasattr(model, "blocks"):  # EfficientNets, MobileNets
        stem = [layer for key, layer in model.named_children() if key != "blocks"]
        layers = [*stem, *model.blocks]
        ends = [len(stem) + stage for stage in model.feature_info.get("stage")]
    else:
        raise make_unsupported_backbone_error(name, "cannot be split into sequential stages")
    stages_by_stride: dict[int, nn.Sequential] = defaultdict(nn.Sequential)
    for stride, start, end in zip(model.feature_info.reduction(), [0, *ends], ends, strict=False):
        stages_by_stride[stride].extend(layers[start:end])
    return dict(stages_by_stride)
