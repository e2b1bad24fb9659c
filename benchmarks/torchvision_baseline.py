"""The baseline: divalign's layers in stock torchvision detectors, with a standard training loop."""

import copy
from collections.abc import Iterator
from itertools import count
from typing import Any

import imagecorruptions
import numpy as np
import PIL.Image
import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.functional import kl_div, logsigmoid, smooth_l1_loss
from torchvision.models.detection import FCOS, FasterRCNN
from torchvision.ops import MultiScaleRoIAlign
from torchvision.transforms.functional import to_tensor

from divalign_cli.corruptions import resolve_names
from divalign_cli.datasets import Dataset
from divalign_cli.detectors import Detector
from divalign_cli.detectors.ops.batch_norm_fusion import FusedBatchNorm2d
from divalign_cli.detectors.ops.depthwise import FastDepthwiseConv2d
from divalign_cli.detectors.ops.layer_replacement import replace_layers
from divalign_cli.settings import Settings

_CORRUPTION_NAMES = resolve_names(["imagenet-c"])  # imagecorruptions has no Fourier corruptions


class _Backbone(nn.Module):
    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.stages, self.fpn = detector.backbone.stages, getattr(detector.neck, "fpn", None)
        self.strides, self.out_channels = detector.settings.strides, detector.neck.channels

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        feature_maps = {}
        for stride, stage in self.stages.items():
            features = stage(features)
            if int(stride) in self.strides:
                feature_maps[stride] = features
        return self.fpn(feature_maps) if self.fpn else feature_maps


def _to_stock_layer(layer: Any) -> nn.Module:
    """Return the stock torch equivalent of an optimised divalign `layer`, with the same weights."""
    if isinstance(layer, FastDepthwiseConv2d):
        geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups
        baseline = nn.Conv2d(
            layer.in_channels, layer.out_channels, *geometry, layer.bias is not None
        )
    elif isinstance(layer, FusedBatchNorm2d):
        baseline = BatchNormAct2d(len(layer.weight), layer.eps, apply_act=False)
        baseline.act = layer.act
    elif isinstance(layer, nn.GroupNorm):
        baseline = nn.GroupNorm(layer.num_groups, layer.num_channels)
    else:
        return layer
    baseline.load_state_dict(layer.state_dict(), assign=True)
    return baseline.requires_grad_(layer.weight.requires_grad)


def build_stock_model(
    divalign_detector: Detector, settings: Settings, class_count: int, channels_last: bool
) -> nn.Module:
    """Build a torchvision detector with the weights and frozen layers of `divalign_detector`.

    With `channels_last`, it uses that memory format.
    """
    detector, model_settings = copy.deepcopy(divalign_detector), settings.model
    replace_layers(
        detector,
        {
            layer: replacement
            for layer in detector.modules()
            if (replacement := _to_stock_layer(layer)) is not layer
        },
    )
    transform_options = {
        "min_size": settings.input.short_side,
        "max_size": round(settings.input.short_side * settings.input.max_aspect),
        "image_mean": (detector.backbone.mean.flatten() / 255).tolist(),
        "image_std": (detector.backbone.std.flatten() / 255).tolist(),
    }
    if model_settings.detector == "fcos":
        baseline = FCOS(
            _Backbone(detector),
            class_count,
            anchor_generator=detector.anchor_generator,
            head=detector.head,
            score_thresh=model_settings.score_floor,
            nms_thresh=model_settings.nms_iou,
            **transform_options,
        )
    else:
        rcnn, heads = model_settings.rcnn, detector.roi_heads
        baseline = FasterRCNN(
            _Backbone(detector),
            rpn_anchor_generator=detector.anchor_generator,
            rpn_head=detector.rpn.head,
            rpn_pre_nms_top_n_train=rcnn.train_candidates,
            rpn_pre_nms_top_n_test=rcnn.test_candidates,
            rpn_post_nms_top_n_train=rcnn.train_proposals,
            rpn_post_nms_top_n_test=rcnn.test_proposals,
            box_roi_pool=MultiScaleRoIAlign(
                list(map(str, model_settings.strides)), rcnn.pool_size, 2
            ),
            box_head=nn.Sequential(detector.backbone.rest or nn.Identity(), heads.box_head),
            box_predictor=heads.box_predictor,
            box_batch_size_per_image=rcnn.regions,
            **transform_options,
        )
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    baseline.backbone.register_forward_pre_hook(
        lambda _, inputs: inputs[0].contiguous(memory_format=memory_format)
    )
    for weight in baseline.parameters():  # `to` would leave 1x1 kernels marked as channels-last
        if weight.ndim == 4:
            weight.data = torch.empty_like(weight, memory_format=memory_format).copy_(weight.data)
    return baseline


class TwoViewDataset(torch.utils.data.Dataset):
    def __init__(self, dataset: Dataset, first_label: int) -> None:
        self.dataset, self.first_label = dataset, first_label
        imagecorruptions.corrupt(np.zeros((32, 32, 3), np.uint8), 1, "glass_blur")  # JIT warm-up

    def __getitem__(self, key: int) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        dataset, rng = self.dataset, np.random.default_rng(key)
        index = key % len(dataset)
        clean = np.array(PIL.Image.open(dataset.get_image_path(index)).convert("RGB"))
        corrupted = imagecorruptions.corrupt(
            clean, int(rng.integers(1, 6)), rng.choice(_CORRUPTION_NAMES)
        )
        target = {
            "boxes": torch.tensor(
                dataset.boxes_xyxy[dataset.get_box_slice(index)], dtype=torch.float32
            ),
            "labels": torch.tensor(dataset.labels[dataset.get_box_slice(index)] + self.first_label),
        }
        return to_tensor(clean), to_tensor(corrupted.copy()), target


def iter_training_steps(
    baseline: nn.Module,
    dataset: Dataset,
    settings: Settings,
    precision: torch.dtype,
    start_index: int,
) -> Iterator[None]:
    """Run DivAlign training from image `start_index` indefinitely, yielding after each step."""
    train_settings, device = settings.train, next(baseline.parameters()).device
    micro_batch_size = train_settings.micro_batch or train_settings.batch_size
    loader = torch.utils.data.DataLoader(
        TwoViewDataset(dataset, first_label=int(settings.model.is_two_stage)),
        micro_batch_size,
        sampler=count(start_index),
        num_workers=train_settings.workers or 0,
        collate_fn=list,
        pin_memory=device.type == "cuda",
    )
    parameters = [weight for weight in baseline.parameters() if weight.requires_grad]
    uses_sgd = train_settings.optimizer == "sgd"
    optimizer = (
        torch.optim.SGD(parameters, 1e-5, 0.9) if uses_sgd else torch.optim.AdamW(parameters, 1e-4)
    )
    baseline.train()
    for module in baseline.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()
    for batch_count, samples in enumerate(loader, 1):
        clean, corrupted, targets = zip(*samples, strict=True)
        images = [image.to(device, non_blocking=True) for image in (*clean, *corrupted)]
        targets = [{key: value.to(device) for key, value in target.items()} for target in targets]
        with torch.autocast(device.type, precision, enabled=precision != torch.float32):
            loss = _compute_divalign_loss(baseline, images, targets * 2)
        loss.backward()
        if batch_count % -(-train_settings.batch_size // micro_batch_size) == 0:
            nn.utils.clip_grad_norm_(parameters, train_settings.clip_norm or torch.inf)
            optimizer.step()
            optimizer.zero_grad()
            yield


def _compute_divalign_loss(
    baseline: Any, images: list[Tensor], targets: list[dict[str, Tensor]]
) -> Tensor:
    """Return the stock losses on both views, plus alignment losses on outputs captured by hooks."""
    captured: dict[nn.Module, Any] = {}
    is_dense = isinstance(baseline, FCOS)
    hooked_modules = [baseline.head] if is_dense else list(baseline.roi_heads.children())
    hooks = [
        module.register_forward_hook(
            lambda module, *inputs_and_output: captured.update({module: inputs_and_output})
        )
        for module in hooked_modules
    ]
    loss = sum(baseline(images, targets).values())
    for hook in hooks:
        hook.remove()
    if is_dense:
        outputs = captured[baseline.head][1]
        log_scores = logsigmoid(outputs["cls_logits"].float()).chunk(2)
        boxes = outputs["bbox_regression"].chunk(2)
    else:
        heads, clean_count = baseline.roi_heads, len(images) // 2
        feature_maps, regions, sizes = captured[heads.box_roi_pool][0]
        corrupted_maps = {name: level[clean_count:] for name, level in feature_maps.items()}
        pooled = heads.box_roi_pool(corrupted_maps, regions[:clean_count], sizes[clean_count:])
        logits, deltas = heads.box_predictor(heads.box_head(pooled))
        clean_outputs = [output[: len(pooled)] for output in captured[heads.box_predictor][1]]
        log_scores = clean_outputs[0].float().log_softmax(1), logits.float().log_softmax(1)
        boxes = clean_outputs[1], deltas
    kl_loss = kl_div(*log_scores, reduction="none", log_target=True).mean()
    return loss + kl_loss + smooth_l1_loss(*boxes, beta=1 / 9)
