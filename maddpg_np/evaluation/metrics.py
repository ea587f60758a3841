"""Statistics of episode tables. This module does not import Numba."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..core.environment import strip_agent_number
from ..envs.base import MAX_EPISODE_STEPS
from ..envs.scoring import infer_scoring
from ..storage.tables import Table

SCORE_WINDOW = 100  # Episodes in a moving average.
ROUNDING_TOLERANCE = 1e-9  # A floating-point mean of tenths can be this far below the exact mean.
RETURN_PREFIX = "return_"  # Followed by an agent's name.
MAX_LISTED_AGENTS = 6
BATCH_COUNT = 10  # Batches of consecutive episodes in a standard error.
PSEUDO_OUTLIERS = 2


def compute_moving_average(values: np.ndarray, window: int = SCORE_WINDOW) -> np.ndarray:
    """Return the mean of each full window. Entry i ends at episode number i + window."""
    sums = np.concatenate([[0], np.cumsum(values)])
    return (sums[window:] - sums[:-window]) / window


def find_threshold_episode(values: np.ndarray, threshold: float) -> int | None:
    """Return the number of the first episode at which the moving average reaches `threshold`."""
    indices = np.flatnonzero(compute_moving_average(values) >= threshold - ROUNDING_TOLERANCE)
    return int(indices[0]) + SCORE_WINDOW if len(indices) else None


def returns_differ(table: Table) -> bool:
    """Return whether the agents' returns differ in any row."""
    first, *others = (column for name, column in table.items() if name.startswith(RETURN_PREFIX))
    return not all(np.allclose(first, other, 1e-6, 0, equal_nan=True) for other in others)


def group_returns(
    values: Mapping[str, Any], columns: Iterable[str], prefix: str = ""
) -> dict[str, Any]:
    """Return values[prefix + column] for each return column, by agent name.

    With more than MAX_LISTED_AGENTS agents, return the mean for each agent type instead.
    """
    by_agent = {
        name.removeprefix(RETURN_PREFIX): values[prefix + name]
        for name in columns
        if name.startswith(RETURN_PREFIX) and prefix + name in values
    }
    if len(by_agent) <= MAX_LISTED_AGENTS:
        return by_agent
    by_type: dict[str, list[Any]] = {}
    for name, value in by_agent.items():
        by_type.setdefault(strip_agent_number(name) or "agent", []).append(value)
    return {
        f"{agent_type} (mean of {len(group)})": np.mean(group, axis=0)
        for agent_type, group in by_type.items()
    }


def get_truncation_step(table: Table) -> int | None:
    """Return MAX_EPISODE_STEPS if an episode was truncated there, making its return partial."""
    return MAX_EPISODE_STEPS if np.any(table["length"] >= MAX_EPISODE_STEPS) else None


def has_collapsed(scores: np.ndarray) -> bool:
    """Return whether the moving average exceeded 1 and later fell below half of its maximum."""
    means = compute_moving_average(scores)
    best_means = np.maximum.accumulate(means)
    return bool(np.any((best_means > 1) & (means < best_means / 2)))


def summarize_training(table: Table) -> dict[str, Any]:
    """Return the metrics of the training episodes. Means are None without a full window."""
    scoring = infer_scoring(table)
    summary: dict[str, Any] = {"episodes": len(table["score"]), "solved_episode": None}
    for name in scoring.names:
        means = compute_moving_average(table[name]).tolist() or [None]
        summary[f"best_{name}"] = max(means)
        summary[f"last_{name}"] = means[-1]
    for threshold in scoring.thresholds:
        summary[threshold.key] = find_threshold_episode(table[threshold.score], threshold.value)
    if scoring.benchmark:
        summary["collapsed"] = has_collapsed(table[scoring.benchmark.score])
    return summary


def compute_standard_error(values: np.ndarray, plausible: Iterable[float] = ()) -> float | None:
    """Return a standard error for which mean ± 1.96 errors is a 95% interval; None for one value.

    Consecutive episodes can be correlated, so the variance is the larger of the i.i.d. estimate
    and the batch-means estimate. A sample that misses rare failures also underestimates the
    variance. So, as in the Agresti-Coull interval, PSEUDO_OUTLIERS outcomes are added, each as far
    from the mean as the most distant observed or `plausible` value.
    """
    count = len(values)
    if count < 2:
        return None
    batches = np.array_split(values, min(BATCH_COUNT, count))
    batch_means = np.array([batch.mean() for batch in batches])
    variance = max(sample.var(ddof=1) / len(sample) for sample in (values, batch_means))
    max_deviation = np.abs(np.append(values, list(plausible)) - values.mean()).max()
    return math.sqrt(variance + PSEUDO_OUTLIERS * (max_deviation / count) ** 2)


def summarize_episodes(table: Table, baselines: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the mean of each metric, followed by its standard error.

    With `baselines`, the error of `score` allows for rare episodes at the better baseline's score.
    """
    result: dict[str, Any] = {"episodes": len(table["score"]), "cut_at": get_truncation_step(table)}
    columns = {name: table[name] for name in table if name not in ("episode", "steps", "success")}
    plausible: dict[str, list[float]] = {"success_rate": [0, 1]}
    if "success" in table:
        columns["success_rate"] = table["success"]
    if baselines:
        plausible["score"] = [max(baselines["random_score"], baselines["idle_score"])]
    for name, values in columns.items():
        # With agents named a and a_se, the key return_a_se already holds a mean.
        error_key = f"se_{name}" if f"{name}_se" in columns else f"{name}_se"
        result[name] = float(values.mean())
        result[error_key] = compute_standard_error(values, plausible.get(name, ()))
    return result
