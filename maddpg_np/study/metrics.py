"""The metrics by which a study compares its arms, computed from the runs' summaries."""

import math
from typing import Any, NamedTuple

from ..envs.scoring import ScoreThreshold, Scoring
from .statistics import (
    Estimate,
    estimate_median,
    estimate_proportion,
    estimate_proportion_difference,
    estimate_shift,
)

Summary = dict[str, Any]  # The content of summary.json; empty for a failed run.
ArmSummaries = dict[str, list[Summary]]
AGENT_RETURN_PREFIX = "return of "


class Metric(NamedTuple):
    """The median of a summary value over runs, or the proportion of runs where it is true."""

    label: str
    key: str
    worst: float = -math.inf  # The value of a run that failed or did not reach a threshold.
    format_spec: str = ".2f"

    @property
    def is_proportion(self) -> bool:
        return isinstance(self.worst, bool)

    def get_values(self, runs: list[Summary]) -> list[float]:
        values = [self.worst if run.get(self.key) is None else run[self.key] for run in runs]
        return [bool(value) for value in values] if self.is_proportion else values

    def estimate(self, runs: list[Summary]) -> Estimate:
        estimator = estimate_proportion if self.is_proportion else estimate_median
        return estimator(self.get_values(runs))

    def estimate_difference(self, a: list[Summary], b: list[Summary], alpha: float) -> Estimate:
        estimator = estimate_proportion_difference if self.is_proportion else estimate_shift
        return estimator(self.get_values(a), self.get_values(b), alpha)

    def format_number(self, number: float, sign: str = "") -> str:
        return f"{number:{sign}{self.format_spec}}" if math.isfinite(number) else "n/a"

    def format_value(self, runs: list[Summary]) -> str:
        if self.is_proportion:
            return f"{sum(self.get_values(runs))} of {len(runs)}"
        return self.format_number(self.estimate(runs).value)

    def describe(self, runs: list[Summary]) -> str:
        value = self.format_value(runs)
        return f"{value} {self.label}" if self.is_proportion else f"median {self.label} {value}"


POLICY_SCORE = Metric("saved policy's score", "policy_score")
COLLAPSED = Metric("collapsed", "collapsed", True, ".0%")
TARGET_METRICS = [
    Metric("reached the target", "target_reached", False, ".0%"),
    Metric("episodes to the target", "target_episodes", math.inf, ",.0f"),
    Metric("updates to the target", "target_updates", math.inf, ",.0f"),
]


def make_reached_metric(threshold: ScoreThreshold) -> Metric:
    return Metric(f"reached {threshold.value}", threshold.key, False, ".0%")


def add_target_values(run: Summary) -> Summary:
    if run.get("ending") != "target":
        return run
    costs = {"target_episodes": run["episodes"], "target_updates": run["updates"]}
    return run | costs | {"target_reached": True}


def select_metrics(arms: ArmSummaries, scoring: Scoring) -> tuple[list[Metric], list[Metric]]:
    """Return the learning metrics other than POLICY_SCORE, and the stability metrics."""
    finished = [run for runs in arms.values() for run in runs if run]
    learning: list[Metric] = []
    if any(run.get("interests_differ") for run in finished):
        keys = [key for key in finished[0] if key.startswith(AGENT_RETURN_PREFIX)]
        learning += [Metric(key, key) for key in keys if all(key in run for run in finished)]
    if not finished or any(run["last_score"] is None for run in finished):
        return learning, []  # The other metrics need a full window of episodes.
    if scoring.solved:
        learning.append(Metric("solved", scoring.solved.key, False, ".0%"))
        learning.append(Metric("episodes to solve", scoring.solved.key, math.inf, ",.0f"))
    all_have_target = all(run.get("target") is not None for run in finished)
    if all_have_target and any(run["ending"] == "target" for run in finished):
        # Early stopping biases the best and last means, so report the cost of the target instead.
        return learning + TARGET_METRICS, [COLLAPSED] if scoring.benchmark else []
    column = scoring.names[-1]
    name = column.replace("_", " ").replace("score", "mean")
    best = Metric(f"best {name}", f"best_{column}")
    last = Metric(f"last {name}", f"last_{column}")
    if scoring.benchmark:
        return [*learning, best], [make_reached_metric(scoring.benchmark), COLLAPSED, last]
    return [*learning, best, last], []


def rank_arms(arms: ArmSummaries) -> list[str]:
    """Return the arm names by the median score of their saved policies, best first."""
    return sorted(arms, key=lambda name: -POLICY_SCORE.estimate(arms[name]).value)
