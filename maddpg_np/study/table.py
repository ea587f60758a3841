"""A study's verdict and tables, in Markdown."""

import math
import re
from itertools import combinations, product

from ..envs.scoring import Scoring
from .metrics import (
    POLICY_SCORE,
    ArmSummaries,
    Metric,
    add_target_values,
    rank_arms,
    select_metrics,
)
from .statistics import Estimate, get_mann_whitney_rank

Pairs = list[tuple[str, str]]  # The arms to compare with each other.
ALPHA = 0.05
MAX_ARMS_FOR_ALL_PAIRS = 4
MIN_SEEDS = 6  # With fewer seeds, the 95% interval of a median is unbounded.


def format_comparison(arms: ArmSummaries, scoring: Scoring) -> str:
    """Return the verdict, followed by tables of the arms' metrics and their differences."""
    control_arm = next(iter(arms))  # Chosen before ranking, to avoid selection bias.
    arms = {name: list(map(add_target_values, arms[name])) for name in rank_arms(arms)}
    pairs = list(combinations(arms, 2))
    if len(arms) > MAX_ARMS_FOR_ALL_PAIRS:
        pairs = [pair for pair in pairs if control_arm in pair]
    learning, stability = select_metrics(arms, scoring)

    ranking = [f"{escape_markdown(name)} {POLICY_SCORE.format_value(arms[name])}" for name in arms]
    paragraphs = [f"Median score of the saved policies: {', '.join(ranking)}."]
    if any(run.get("competitive") for runs in arms.values() for run in runs):
        paragraphs.append("The agents compete, so a higher score need not mean a stronger policy.")
    if stability:
        lines = ["Stability in training:\n"]
        for name, runs in arms.items():
            descriptions = [metric.describe(runs) for metric in stability]
            lines.append(f"- {escape_markdown(name)}: {', '.join(descriptions)}")
        paragraphs.append("\n".join(lines))
    groups = {"policy score": [POLICY_SCORE], "stability": stability, "other metrics": learning}
    for group_name, metrics in groups.items():
        if pairs and metrics:
            differences = format_significant_differences(arms, pairs, metrics)
            paragraphs.append(f"Significant differences in {group_name}: {differences}.")
    tables = [format_table(arms, pairs, [POLICY_SCORE, *learning])]
    if stability:
        tables.append(format_table(arms, pairs, stability))
    note = f"Cells are medians or counts of runs, with 95% intervals from {MIN_SEEDS} seeds up."
    if any("n/a" in table for table in tables):
        note += " A value is n/a where too few runs finished or reached the threshold."
    return "\n\n".join([*paragraphs, *tables, note])


def format_significant_differences(arms: ArmSummaries, pairs: Pairs, metrics: list[Metric]) -> str:
    """List the differences that are significant after a Bonferroni correction."""
    alpha = ALPHA / (len(pairs) * len(metrics))
    smallest_counts = sorted(map(len, arms.values()))[:2]
    if smallest_counts[0] < MIN_SEEDS or get_mann_whitney_rank(*smallest_counts, alpha) < 1:
        return "too few seeds to test"
    findings = []
    for metric, (a, b) in product(metrics, pairs):
        difference = metric.estimate_difference(arms[a], arms[b], alpha)
        if difference.low > 0 or difference.high < 0:
            higher, lower = (a, b) if difference.low > 0 else (b, a)
            suffix = "" if metric is POLICY_SCORE else f' in "{metric.label}"'
            findings.append(escape_markdown(f"{higher} is above {lower}{suffix}"))
    return "; ".join(findings) or "none"


def format_table(arms: ArmSummaries, pairs: Pairs, metrics: list[Metric]) -> str:
    """Return a table with a column per metric, and a row per arm and per pair of arms."""
    rows = [["", "seeds", *(escape_markdown(metric.label) for metric in metrics)]]
    for name, runs in arms.items():
        row = [escape_markdown(name), str(len(runs))]
        for metric in metrics:
            interval = format_interval(metric, metric.estimate(runs), len(runs))
            row.append(metric.format_value(runs) + interval)
        rows.append(row)
    for a, b in pairs:
        row = [escape_markdown(f"{a} - {b}"), ""]
        for metric in metrics:
            difference = metric.estimate_difference(arms[a], arms[b], ALPHA)
            interval = format_interval(metric, difference, min(len(arms[a]), len(arms[b])), "+")
            row.append(metric.format_number(difference.value, "+") + interval)
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def format_interval(metric: Metric, estimate: Estimate, seed_count: int, sign: str = "") -> str:
    _, low, high = estimate
    if seed_count < MIN_SEEDS or not (math.isfinite(low) or math.isfinite(high)):
        return ""
    return f" ({metric.format_number(low, sign)} to {metric.format_number(high, sign)})"


def escape_markdown(text: str) -> str:
    """Escape Markdown syntax in `text`. An underscore inside a word needs no escape."""
    return re.sub(r"[\\`*\[\]<>|$~&#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
