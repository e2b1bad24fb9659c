"""DivAlign's two terms, as functions of two views' fp32 outputs at the same locations."""

from torch import Tensor
from torch.nn.functional import kl_div, logsigmoid, smooth_l1_loss

from divalign_cli.settings import AlignSettings


def compute_softmax_kl(clean: Tensor, corrupted: Tensor, align: AlignSettings) -> Tensor:
    """Return the (R,) KL divergences of the class distributions, from (R, K + 1) logits."""
    return _compute_kl_terms(clean.log_softmax(-1), corrupted.log_softmax(-1), align).sum(-1)


def compute_bernoulli_kl(clean: Tensor, corrupted: Tensor, align: AlignSettings) -> Tensor:
    """Return the elementwise KL divergence of independent sigmoids, from logits of any shape."""
    positive_term = _compute_kl_terms(logsigmoid(clean), logsigmoid(corrupted), align)
    return positive_term + _compute_kl_terms(logsigmoid(-clean), logsigmoid(-corrupted), align)


def compute_box_alignment_loss(clean: Tensor, corrupted: Tensor, align: AlignSettings) -> Tensor:
    """Return the squared L2 or smooth L1 distance of (..., 4) box outputs, by `align.form`."""
    clean = clean.detach() if align.stop_gradient else clean
    if align.form == "text":
        return (clean - corrupted).square().sum(-1)
    return smooth_l1_loss(corrupted, clean, beta=1 / 9, reduction="none").mean(-1)


def _compute_kl_terms(log_clean: Tensor, log_corrupted: Tensor, align: AlignSettings) -> Tensor:
    """Return elementwise KL terms: KL(clean ‖ corrupted) in the paper, the reverse in its code."""
    log_clean = log_clean.detach() if align.stop_gradient else log_clean
    log_p, log_q = (log_clean, log_corrupted)
    if align.form == "code":
        log_p, log_q = log_q, log_p
    return kl_div(log_q, log_p, reduction="none", log_target=True)
