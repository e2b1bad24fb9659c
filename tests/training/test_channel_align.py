import math
from functools import partial

import pytest
import torch
from tiny import (
    FAMILIES,
    build_tiny_detector,
    make_batch,
    make_noise_images,
    make_tiny_robust_overrides,
    make_tiny_settings,
    resolve_preset_for_dataset,
    write_squares_dataset,
)

from divalign_cli.datasets import load_dataset
from divalign_cli.engine.training.builders import build_objective
from divalign_cli.engine.training.trainer import build_training_batches
from divalign_cli.errors import InputError
from divalign_cli.objectives import get_objective_class
from divalign_cli.objectives.domain_alignment import (
    ChannelDomainClassifier,
    MaskedFeatureMap,
    PixelDomainClassifier,
    compute_channel_statistics_distance,
    compute_domain_loss,
    compute_gram_distance,
    standardize_domains,
)

BOXES, LABELS = [[[10, 12, 50, 60]], [[30, 20, 120, 110]]], [[0], [1]]
CPU = torch.device("cpu")
LEARNED_CLASSIFIER = {"adapt__sca_classifier": "learnt", "model__frozen_stride": 4}
DARK_IMAGES = [image // 4 for image in make_noise_images(2, seed=1)]


def make_objective(family="fcos", **changes):
    settings = make_tiny_settings(family, **changes)
    objective = get_objective_class("channel-align")(
        build_tiny_detector(settings), settings
    ).train()
    for classifier in objective.sca.values():
        classifier.slopes.data.fill_(0.1)  # the initial slope of 0 gives no backbone gradient
    return objective


def compute_losses(objective, target=DARK_IMAGES):
    return objective(make_batch(make_noise_images(2), BOXES, LABELS, target=target), 1.0)


def make_unpadded_map(values):
    values = torch.as_tensor(values, dtype=torch.float32)
    return MaskedFeatureMap.from_padded(values, [values.shape[2:]] * len(values), 1)


@pytest.mark.parametrize("term", ["sca", "rdc"])
@pytest.mark.parametrize("family", FAMILIES)
def test_backbone_maximizes_the_loss_that_the_classifier_minimizes(family, term):
    objective = make_objective(family, adapt__reversal=0.5, **LEARNED_CLASSIFIER)
    backbone = objective.detector.backbone.stages["8"][0][0].conv1.weight
    classifier = list(getattr(objective, term).parameters())[-1]
    loss = compute_losses(objective).terms[term]
    gradients = torch.autograd.grad(loss, [backbone, classifier])
    for weight, gradient, sign in zip((backbone, classifier), gradients, (1, -1), strict=True):
        step = 0.02 * gradient / gradient.norm()
        weight.data -= step
        assert sign * (compute_losses(objective).terms[term] - loss) > 0
        weight.data += step


def test_reversal_scales_the_gradient_and_keeps_the_values():
    values = torch.tensor([[[[1.0, 2.0]]]], requires_grad=True)
    reversed_values = make_unpadded_map(values).reverse_gradient(0.25).values
    reversed_values.square().sum().backward()
    assert (reversed_values.flatten().tolist(), values.grad.flatten().tolist()) == (
        [1, 2],
        [-0.5, -1],
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_identical_domains_give_zero_distance_and_chance_accuracy(family):
    for changes, expected_measures in (({}, [0, 0, 0, 0.5]), (LEARNED_CLASSIFIER, [0.5] * 4)):
        objective = make_objective(family, **{"model__frozen_stride": 0} | changes)
        same, different = compute_losses(objective, make_noise_images(2)), compute_losses(objective)
        assert same.terms["cca"] == 0 < different.terms["cca"]
        assert [value.item() for value in same.measures.values()] == pytest.approx(
            expected_measures
        )


def test_terms_are_weighted_independently_and_unused_modules_are_not_built():
    baseline = compute_losses(make_objective(adapt__sca_weight=1)).terms
    weighted = compute_losses(
        make_objective(adapt__sca_weight=2, adapt__cca_weight=3, adapt__rdc_weight=4)
    )
    for name, weight in (("sca", 2), ("cca", 3), ("rdc", 4), ("class", 1)):
        torch.testing.assert_close(weighted.terms[name], weight * baseline[name])
    sca_only = make_objective(adapt__sca_strides=[16], adapt__cca_weight=0, adapt__rdc_weight=0)
    assert list(compute_losses(sca_only).measures) == ["sca_16_gap"]
    sum(compute_losses(sca_only).terms.values()).backward()
    assert all(weight.grad is not None for weight in sca_only.parameters() if weight.requires_grad)


def test_rejects_aligning_a_frozen_stage():
    with pytest.raises(InputError, match=r"\[8, 16, 32\]"):
        make_objective(adapt__sca_strides=[4], model__frozen_stride=4)


def test_self_channel_loss_matches_worked_example():
    classifier = ChannelDomainClassifier(2)
    for weight in classifier.parameters():
        weight.data.zero_()
    classifier.filters.weight.data[:, 0, 1, 1] = 1
    classifier.slopes.data[:, 0, 0] = torch.tensor([0.1, -0.2])
    source, target = (
        make_unpadded_map([[[[1, 3]], [[-5, 1]]]]),
        make_unpadded_map([[[[4, 4]], [[1, 1]]]]),
    )
    # Channel means (2, 0.5) and (4, 1), so the target's logits are 20 * (0.1 * 1, -0.2 * 0.25).
    loss, accuracy = compute_domain_loss(*classifier(source, target))
    assert loss.item() == pytest.approx((math.log1p(math.exp(-2)) + math.log1p(math.exp(1))) / 2)
    assert accuracy == 0.5


def test_pixel_domain_loss_matches_worked_example_and_excludes_padding():
    source = MaskedFeatureMap.from_padded(torch.tensor([[[[-1.0, 2.0, 99.0]]]]), [(8, 9)], 8)
    loss, accuracy = compute_domain_loss(source, make_unpadded_map([[[[3]]]]))
    source_loss = (math.log1p(math.exp(-1)) + math.log1p(math.exp(2))) / 2
    assert loss.item() == pytest.approx((source_loss + math.log1p(math.exp(-3))) / 2)
    assert accuracy == 0.75
    widths = [layer.out_channels for layer in PixelDomainClassifier(512).layers[::2]]
    assert widths == [256, 128, 64, 1]


def test_gram_distance_matches_worked_example():
    source = make_unpadded_map([[[[1, 3]], [[2, 0]]]])  # Gram [[5, 1], [1, 2]]
    # Every entry of the target's Gram matrix is 4.
    target = MaskedFeatureMap.from_padded(torch.tensor([[[[2.0, 77]], [[2.0, 77]]]]), [(1, 1)], 1)
    assert compute_gram_distance(source, target, 0).item() == pytest.approx((1 + 9 + 9 + 4) / 4)
    assert compute_gram_distance(source, target, 2).item() == pytest.approx(
        (1 + 18 / math.e**2 + 4) / 4
    )


def test_channel_statistics_distance_matches_worked_example():
    source = make_unpadded_map(
        [[[[1, 3]], [[0, 0]]], [[[0, 6]], [[0, 0]]]]
    )  # mean 2.5 and std 2; zeros
    target = MaskedFeatureMap.from_padded(
        torch.tensor([[[[1.0, 2, 77]], [[3.0, 3, 77]]]]), [(1, 2)], 1
    )
    assert compute_channel_statistics_distance(source, target).item() == pytest.approx(
        (1 + 1.5**2 + 9) / 2, abs=0.01
    )


@pytest.mark.parametrize(
    "distance_fn",
    [compute_channel_statistics_distance, partial(compute_gram_distance, decay=1)],
    ids=["sca", "cca"],
)
def test_standardized_distance_is_invariant_to_shift_and_scale(distance_fn):
    torch.manual_seed(0)
    source, target = torch.rand(2, 1, 4, 32, 32)
    baseline = distance_fn(
        *standardize_domains(make_unpadded_map(source), make_unpadded_map(2 * target))
    )
    transformed = distance_fn(
        *standardize_domains(
            make_unpadded_map(1e3 * source + 5e3), make_unpadded_map(2e3 * target + 5e3)
        )
    )
    torch.testing.assert_close(transformed, baseline, atol=0, rtol=1e-3)

    # Scaling up a channel that is equal in both domains must not reduce the loss.
    gain = torch.tensor(10.0, requires_grad=True)
    shared_channel = torch.zeros(1, 1, 32, 32).index_fill(2, torch.arange(16), 1) * gain
    domains = (
        make_unpadded_map(torch.cat([domain, shared_channel], 1)) for domain in (source, 2 * target)
    )
    (gain_gradient,) = torch.autograd.grad(
        loss := distance_fn(*standardize_domains(*domains)), gain
    )
    assert gain_gradient * gain / loss > -0.01


def test_training_reduces_channel_statistics_distance():
    objective = make_objective(adapt__cca_weight=0, adapt__rdc_weight=0)
    optimizer = torch.optim.Adam(
        [parameter for parameter in objective.parameters() if parameter.requires_grad], 3e-3
    )
    loss_history = []
    for _ in range(15):
        loss_history.append(loss := compute_losses(objective).terms["sca"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss_history[-1] < loss_history[0] / 2


def test_default_preset_aligns_only_the_detail_branch(tmp_path):
    dataset = load_dataset(write_squares_dataset(tmp_path / "squares", 4), "train")
    overrides = make_tiny_robust_overrides(tmp_path) | {
        "method": "channel-align",
        "adapt.cca_weight": 1,
    }
    objective = build_objective(
        resolve_preset_for_dataset("robust", dataset, overrides, "cpu", [dataset]), dataset, CPU
    ).train()
    (batch,) = build_training_batches(objective, dataset, [dataset])[0]
    terms = objective(batch, 1.0).terms
    (terms["sca"] + terms["cca"]).backward()
    names_with_gradient = [
        name for name, weight in objective.detector.named_parameters() if weight.grad is not None
    ]
    assert {name.rsplit(".stages.")[0] for name in names_with_gradient} == {"backbone.detail"}
