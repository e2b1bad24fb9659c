import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import FAMILIES, build_tiny_detector, make_batch, make_noise_images, make_tiny_settings

from divalign_cli.detectors.base import SupervisedOutput
from divalign_cli.detectors.heads.divergence import (
    compute_bernoulli_kl,
    compute_box_alignment_loss,
    compute_softmax_kl,
)
from divalign_cli.detectors.heads.faster_rcnn import SampledRegions
from divalign_cli.detectors.heads.padded_ground_truth import BACKGROUND_LABEL
from divalign_cli.detectors.outputs import Features, HeadOutputs
from divalign_cli.objectives import get_objective_class
from divalign_cli.objectives.two_views import perturb_second_view
from divalign_cli.settings import AlignSettings

BOXES, LABELS = [[[10, 12, 50, 60]], [[30, 20, 120, 110]]], [[0], [1]]
CODE_FORM, TEXT_FORM = AlignSettings(form="code"), AlignSettings(form="text")


def compute_losses(family, images, method="divalign", progress=1.0, **changes):
    settings = make_tiny_settings(family, method=method, **changes)
    objective = get_objective_class(method)(build_tiny_detector(settings), settings).train()
    return objective(make_batch(images, BOXES, LABELS), progress).terms


@pytest.mark.parametrize("form", ["code", "text"])
@pytest.mark.parametrize("family", FAMILIES)
def test_only_different_views_diverge(family, form):
    same = compute_losses(family, make_noise_images(2) * 2, align__form=form)
    different = compute_losses(
        family,
        [*make_noise_images(2), *(image // 4 for image in make_noise_images(2))],
        align__form=form,
    )
    for term in ("align_class", "align_box"):
        assert same[term].item() == pytest.approx(0, abs=1e-6)
        assert different[term] > max(100 * same[term].abs(), 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_term_is_scaled_by_its_weight_and_the_ramp(family):
    def compute_alignment_terms(kl, box, **changes):
        all_terms = compute_losses(
            family, make_noise_images(4), align__kl_weight=kl, align__box_weight=box, **changes
        )
        return [all_terms["align_class"].item(), all_terms["align_box"].item()]

    kl, box = compute_alignment_terms(1, 1)
    assert compute_alignment_terms(3, 0) == pytest.approx([3 * kl, 0])
    assert compute_alignment_terms(0, 2, align__ramp=0.5, progress=0.125) == pytest.approx(
        [0, box / 2]
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_divalign_adds_to_the_losses_of_diversify(family):
    diversify_losses, divalign_losses = (
        compute_losses(family, make_noise_images(4), "diversify"),
        compute_losses(family, make_noise_images(4)),
    )
    assert set(divalign_losses) - set(diversify_losses) == {"align_class", "align_box"}
    torch.testing.assert_close(
        {name: divalign_losses[name] for name in diversify_losses}, diversify_losses
    )


def test_softmax_kl_matches_worked_example():
    clean, corrupted = torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.9, 0.1]]).log()
    forward_kl = 0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1)
    reverse_kl = 0.9 * math.log(0.9 / 0.5) + 0.1 * math.log(0.1 / 0.5)
    assert compute_softmax_kl(clean, corrupted, TEXT_FORM).item() == pytest.approx(forward_kl)
    assert compute_softmax_kl(clean, corrupted, CODE_FORM).item() == pytest.approx(reverse_kl)


@given(st.floats(-8, 8), st.floats(-8, 8))
def test_bernoulli_kl_equals_torch_distributions(clean, corrupted):
    logits = torch.tensor([clean, corrupted], dtype=torch.float64)
    p, q = (torch.distributions.Bernoulli(logits=logit) for logit in logits)
    torch.testing.assert_close(
        compute_bernoulli_kl(*logits, TEXT_FORM), torch.distributions.kl_divergence(p, q)
    )
    torch.testing.assert_close(
        compute_bernoulli_kl(*logits, CODE_FORM), torch.distributions.kl_divergence(q, p)
    )


def test_box_alignment_loss_matches_worked_example():
    clean, corrupted = torch.zeros(1, 4), torch.tensor([[1, 0.1, 0, 0]])
    assert compute_box_alignment_loss(clean, corrupted, TEXT_FORM).item() == pytest.approx(1.01)
    assert compute_box_alignment_loss(clean, corrupted, CODE_FORM).item() == pytest.approx(
        (1 - 1 / 18 + 0.045) / 4
    )


@pytest.mark.parametrize(
    "term", [compute_softmax_kl, compute_bernoulli_kl, compute_box_alignment_loss]
)
@pytest.mark.parametrize("stop_gradient", [False, True])
def test_gradients_are_finite_for_saturated_logits_and_respect_stop_gradient(term, stop_gradient):
    clean = torch.tensor([[200.0, -200, 0.5, 199]], requires_grad=True)
    corrupted = torch.tensor([[-200.0, 200, 0, 199]], requires_grad=True)
    term(clean, corrupted, AlignSettings(stop_gradient=stop_gradient)).sum().backward()
    assert corrupted.grad.isfinite().all()
    assert clean.grad is None if stop_gradient else clean.grad.isfinite().all()


def test_normalization_perturbation_changes_half_of_the_second_views_statistics():
    torch.manual_seed(0)
    features = torch.randn(1, 50, 4, 4).add(3).expand(800, -1, -1, -1)
    clean, second_view = perturb_second_view(4, features).chunk(2)
    assert torch.equal(clean, features[:400])
    changed = (second_view - clean).abs().amax((1, 2, 3)) > 1e-4
    assert changed.float().mean() == pytest.approx(0.5, abs=0.07)
    mean_ratios = second_view[changed].mean((2, 3)) / clean[changed].mean((2, 3))
    assert (mean_ratios.mean(), mean_ratios.std()) == pytest.approx((1, 0.75), abs=0.03)
    std_ratios = second_view[changed].std((2, 3)) / clean[changed].std((2, 3))
    assert std_ratios.square().mean() == pytest.approx(1 + 0.75**2, abs=0.06)
    assert perturb_second_view(16, features) is features


def test_feature_perturbation_makes_identical_images_diverge():
    assert compute_losses("fcos", make_noise_images(2) * 2, views__kind="np")["align_class"] > 1e-6


def test_the_two_stage_terms_equal_an_example_worked_from_the_authors_code(monkeypatch):
    """One image, two sampled regions: one on an object of the second class, one on background."""
    detector = build_tiny_detector(make_tiny_settings("faster-rcnn"))
    clean = torch.tensor([[0.2, 0.3, 0.5], [0.8, 0.1, 0.1]])
    corrupted = torch.tensor([[0.5, 0.25, 0.25], [0.6, 0.2, 0.2]])
    deltas = torch.full((2, 12), 7.0)  # only the first region's labelled class is used
    deltas[0, 8:] = torch.tensor([0.5, -0.1, 0, 0])
    regions = SampledRegions(
        torch.zeros(2, 2, 4), torch.tensor([[1, BACKGROUND_LABEL], [0, 0]]), None
    )
    outputs = HeadOutputs(torch.cat([clean.log(), torch.ones(2, 3)]), torch.zeros(4, 12))
    monkeypatch.setattr(
        detector, "_predict_regions", lambda *_: HeadOutputs(corrupted.log(), deltas)
    )
    features = Features({}, [], [(64, 64)] * 2)
    kl, box = detector.divergence(features, SupervisedOutput({}, regions, outputs), CODE_FORM)
    first_region_kl = (
        0.5 * math.log(0.5 / 0.2) + 0.25 * math.log(0.25 / 0.3) + 0.25 * math.log(0.25 / 0.5)
    )
    second_region_kl = 0.6 * math.log(0.6 / 0.8) + 0.4 * math.log(0.2 / 0.1)
    assert kl.item() == pytest.approx((first_region_kl + second_region_kl) / 2)
    assert box.item() == pytest.approx(((0.5 - 1 / 18) + 4.5 * 0.1**2) / 4)
