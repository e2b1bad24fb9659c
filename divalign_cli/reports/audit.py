"""Text formatting of an audit's statistics, for the terminal and the HTML page."""

from rich.text import Text

from divalign_cli.datasets.names import format_count
from divalign_cli.engine.analysis.audit_result import AuditResult

_VERDICT_STYLES = {"familiar": "green", "holds": "yellow", "drops": "red", "unknown": "red"}


def format_audit_statistics(audit: AuditResult) -> list[tuple[str, str, str]]:
    """Return a (name, formatted value, detail) tuple for each statistic of `audit`."""
    sample_description = format_count(audit.images, "image")
    if audit.images < audit.available:
        sample_description += f", sampled from {audit.available:,}"
    statistics = [("Unfamiliar", f"{audit.unfamiliar:.0%}", f"of {sample_description}")]
    estimates = {"mAP50": audit.map50, "precision": audit.precision, "recall": audit.recall}
    for name, metric_estimate in estimates.items():
        estimate, low, high = vars(metric_estimate).values()
        if estimate is not None:
            detail = f"likely {100 * low:.0f} to {100 * high:.0f}"
            statistics.append((f"Estimated {name}", f"{100 * estimate:.0f}", detail))
    if audit.val_map50 is not None:
        statistics.append(("mAP50 on val", f"{100 * audit.val_map50:.0f}", "measured with labels"))
    return statistics


def format_audit_summary(audit: AuditResult) -> Text:
    lines = [
        f"{name:<20}{value:>4}  {detail}\n"
        for name, value, detail in format_audit_statistics(audit)
    ]
    return Text.assemble(
        *lines,
        "\n",
        (audit.advice, _VERDICT_STYLES[audit.verdict]),
        f"\nNext: {audit.next_command}",
    )
