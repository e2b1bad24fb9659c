import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from tiny import build_tiny_detector, make_noise_images, make_tiny_settings, randomize_batch_norms

from divalign_cli.detectors.backbones import get_backbone_class
from divalign_cli.detectors.ops.batch_norm_fusion import cache_fused_parameters, use_cached_fusion
from divalign_cli.errors import InputError
from divalign_cli.settings import load_settings
from divalign_cli.structures.image_batch import ImageBatch


def build_backbone(model_settings, load_pretrained):
    return get_backbone_class(model_settings)(model_settings, load_pretrained=load_pretrained)


def make_pretrained_backbone(name, load_pretrained=False, **changes):
    settings = make_tiny_settings(model__backbone=name, model__pretrained=True, **changes)
    return build_backbone(settings.model, load_pretrained=load_pretrained)


@pytest.mark.parametrize(
    "name", ["test_convnext", "test_vit", "vit_small_patch14_dinov2", "swin_s3_tiny_224"]
)
def test_level_shapes_match_strides(name):
    detector = build_tiny_detector(make_tiny_settings(model__backbone=name))
    levels = detector.features(ImageBatch.from_images(make_noise_images(1, 96, 160))).levels
    assert [tuple(level.shape[1:]) for level in levels] == [(32, 12, 20), (32, 6, 10), (32, 3, 5)]


@pytest.mark.parametrize(
    "name", ["test_resnet", "mobilenetv4_conv_small_035", "test_efficientnet", "resnetv2_18"]
)
def test_fused_batch_norm_matches_timm_features_and_gradients(name):
    fused = make_pretrained_backbone(name, model__frozen_stride=0).train()
    randomize_batch_norms(fused)
    reference = timm.create_model(name, features_only=True).eval()
    reference.load_state_dict(
        dict(zip(reference.state_dict(), fused.stages.state_dict().values(), strict=True))
    )
    assert any(type(module).__name__ == "FusedConv2d" for module in fused.modules())

    image_batch = ImageBatch.from_images(make_noise_images(2, 64, 64))
    actual, expected = (
        list(fused(image_batch).values()),
        reference((image_batch.images - fused.mean) / fused.std),
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    (actual_gradient,), (expected_gradient,) = (
        torch.autograd.grad(maps[-1].sum(), next(model.parameters()))
        for maps, model in ((actual, fused), (expected, reference))
    )
    assert (actual_gradient - expected_gradient).norm() < 1e-2 * expected_gradient.norm()

    with use_cached_fusion(fused), torch.no_grad():
        torch.testing.assert_close(
            list(fused(image_batch).values()), expected, atol=1e-3, rtol=1e-3
        )
    next(fused.parameters()).data.neg_()  # the cached fused weights must have been discarded
    assert not torch.allclose(fused(image_batch)[32], expected[-1], atol=1e-3, rtol=1e-3)

    cache_fused_parameters(fused)
    with use_cached_fusion(fused), torch.no_grad():
        cached_output = fused(image_batch)[32]
    assert (cache_fused_parameters(fused), torch.equal(fused(image_batch)[32], cached_output)) == (
        [],
        True,
    )


def test_features_are_independent_of_batch_in_train_mode():
    model = make_pretrained_backbone("test_resnet").train()
    randomize_batch_norms(model)
    batched, single = (
        model(ImageBatch.from_images(make_noise_images(2)[:count]))[32][0] for count in (2, 1)
    )
    torch.testing.assert_close(batched, single, atol=1e-4, rtol=1e-4)


def test_standardization_is_invariant_to_color_offset_and_padding():
    model = make_pretrained_backbone("test_resnet", model__standardise=True)
    image = make_noise_images(1, 50, 70)[0] // 2
    tinted_image = image + np.array([60, 0, 20], np.uint8)
    unpadded = model(ImageBatch.from_images([image]))[2][0]
    padded = model(ImageBatch.from_images([tinted_image, *make_noise_images(1)]))[2][0]
    torch.testing.assert_close(padded[:, :25, :35], unpadded[:, :25, :35], atol=1e-4, rtol=1e-4)


def test_freezes_early_stages_and_norms_and_drops_unused_stages():
    model = make_pretrained_backbone("test_resnet", model__strides=[8, 16])
    assert (list(model.channels), list(model.get_trainable_channels())) == ([2, 4, 8, 16], [8, 16])
    assert not any(
        "bn" in name and weight.requires_grad for name, weight in model.named_parameters()
    )


def test_all_parameters_are_trainable_without_pretrained_weights():
    model = build_backbone(make_tiny_settings().model, load_pretrained=True).train()
    assert all(weight.requires_grad for weight in model.parameters())
    assert model.stages.training


def test_weights_load_from_a_local_file(tmp_path):
    source = timm.create_model("test_resnet")
    save_file(source.state_dict(), tmp_path / "w.safetensors")
    model = make_pretrained_backbone(
        "test_resnet", load_pretrained=True, model__backbone_weights=tmp_path / "w.safetensors"
    )
    assert torch.equal(model.stages["8"][0][0].conv1.weight, source.layer2[0].conv1.weight)


def test_download_error_suggests_local_weights_file():
    with pytest.raises(InputError, match=r"model\.backbone_weights=FILE"):
        make_pretrained_backbone(
            "test_byobnet.r160_in1k", load_pretrained=True
        )  # the tests run with the hub offline


@pytest.mark.parametrize(
    ("name", "suggestion"), [("resnt18", '"resnet18"'), ("resnet18.tv_1k", '"resnet18.tv_in1k"')]
)
def test_unknown_backbone_name_suggests_closest_match(name, suggestion):
    with pytest.raises(InputError, match=suggestion):
        make_pretrained_backbone(name)


@pytest.mark.parametrize(
    "name", ["beit_base_patch16_224", "vit_relpos_small_patch16_224", "samvit_base_patch16_224"]
)
def test_unsupported_transformer_error_lists_supported_models(name):
    with pytest.raises(InputError, match="absolute or rotary positions"), torch.device("meta"):
        make_pretrained_backbone(name)


def test_vgg16_has_stride_16_and_uses_its_hidden_layers_as_box_head():
    model = build_backbone(load_settings("foggy-rcnn").model, load_pretrained=False)
    assert model.channels == {1: 64, 2: 128, 4: 256, 8: 512, 16: 512}
    assert list(model.get_trainable_channels()) == [4, 8, 16]
    assert model.rest(torch.zeros(1, 512, 14, 14)).shape == (1, 4096, 1, 1)
