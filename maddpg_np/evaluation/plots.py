"""A run's learning curve and diagnostics plots. They do not touch pyplot's global state."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ..config import Config
from ..envs.scoring import Scoring, infer_scoring
from ..storage.files import open_atomic
from ..storage.tables import Table
from .metrics import (
    SCORE_WINDOW,
    compute_moving_average,
    get_truncation_step,
    group_returns,
    returns_differ,
)

BASELINE_STYLES = {"random_score": ("random policy", ":"), "idle_score": ("no-op policy", "-.")}
EVALUATION_STYLE: dict[str, Any] = {"ls": "", "marker": "D", "mfc": "white", "mew": 1.5}
MAX_SCATTER_POINTS = 5000
MAX_TICK_INTERVALS = 5  # Each tick adds to the drawing time.


def plot_run(
    run_directory: Path,
    config: Config,
    env_name: str,
    episodes: Table,
    evaluations: Table,
    summary: dict[str, Any],
) -> None:
    """Write curve.png and diagnostics.png into `run_directory`."""
    title = f"{config.variant}, seed {config.seed}: training {env_name}"
    if config.init:
        source_name = Path(config.init).name
        title = f"Initialized from {source_name}: {summary['updates']:,} more updates {env_name}"
        summary = summary | {"solved_episode": None}  # The source run did the learning.
    plot_learning_curve(run_directory / "curve.png", episodes, title, summary, evaluations)
    plot_diagnostics(run_directory / "diagnostics.png", evaluations)


def plot_learning_curve(
    path: Path,
    episodes: Table,
    title: str,
    summary: dict[str, Any],
    evaluations: Table | None = None,
) -> None:
    """Plot one panel per score. `evaluations` is None if `episodes` are not from training."""
    scoring = infer_scoring(episodes)
    x = episodes[scoring.x_axis_column]
    episode_label = "training episode" if evaluations else "episode"
    height = 2 + 2.2 * len(scoring.names)
    figure = Figure((10, height))
    figure.subplots_adjust(0.08, 0.55 / height, 0.76, 1 - 0.7 / height, hspace=0.22)
    figure.suptitle(title, y=1 - 0.1 / height, parse_math=False)
    panels = figure.subplots(len(scoring.names), sharex=True, squeeze=False)[:, 0]
    for axes, column, description in zip(panels, scoring.names, scoring.descriptions, strict=True):
        if column == "score":
            plot_returns(axes, episodes, evaluations or {}, episode_label)
            if solved_episode := summary.get("solved_episode"):
                label = f"solved at episode {solved_episode}"
                axes.axvline(solved_episode, color="C2", lw=1, label=label)
        else:
            plot_episode_scores(axes, x, episodes[column], "C0", episode_label)
        plot_reference_lines(axes, scoring, column, summary)
        label = get_score_label(scoring, column, get_truncation_step(episodes))
        axes.set_ylabel(label)
        axes.locator_params(nbins=MAX_TICK_INTERVALS)
        if len(panels) > 1:
            axes.set_title(f"{label.capitalize()}: {description}", y=1, fontsize=10)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    panels[-1].set_xlabel(scoring.x_axis_column)
    save_figure(figure, path)


def plot_returns(axes: Axes, episodes: Table, evaluations: Table, episode_label: str) -> None:
    """Plot the score with its evaluations, and each agent's return if the returns differ."""
    scoring = infer_scoring(episodes)
    x = episodes[scoring.x_axis_column]
    eval_x = evaluations.get("steps", np.empty(0))
    if scoring.x_axis_column == "episode":
        eval_x = np.searchsorted(episodes["steps"], eval_x, "right")
    has_agent_curves = not scoring.cooperative and returns_differ(episodes)
    color = "0.2" if has_agent_curves else "C1"
    plot_episode_scores(axes, x, episodes["score"], color, episode_label)
    if evaluations:
        label = "deterministic evaluation"
        axes.plot(eval_x, evaluations["eval_score"], c=color, label=label, **EVALUATION_STYLE)
    if not has_agent_curves:
        return
    axes.set_title(f"Black: {scoring.descriptions[0]}", y=1, fontsize=10)
    returns = group_returns(episodes, episodes)
    eval_returns = group_returns(evaluations, evaluations)
    teams: dict[bytes, list[str]] = {}  # Agents with identical returns share one curve.
    for name, values in returns.items():
        teams.setdefault(values.tobytes(), []).append(name)
    for index, (name, *teammates) in enumerate(teams.values()):
        plot_episode_scores(axes, x, returns[name], f"C{index}")
        axes.plot(eval_x, eval_returns.get(name, []), c=f"C{index}", **EVALUATION_STYLE)
        label = f"{name} and {len(teammates)} more" if teammates else name
        axes.plot([], [], c=f"C{index}", lw=2, label=f" {label}")  # A leading "_" would hide it.


def plot_episode_scores(
    axes: Axes, x: np.ndarray, scores: np.ndarray, color: str, label: str | None = None
) -> None:
    """Plot each episode's score as a point, and their moving average as a line."""
    if len(x) <= SCORE_WINDOW:
        axes.plot(x, scores, ".", color=color, label=label)
        return
    shown = np.arange(0, len(x), len(x) // MAX_SCATTER_POINTS + 1)
    if len(x) > MAX_SCATTER_POINTS:  # Omit outliers, which would flatten the moving average.
        low, high = np.percentile(scores, [1, 99])
        shown = shown[(low <= scores[shown]) & (scores[shown] <= high)]
    axes.plot(x[shown], scores[shown], ".", color=color, mew=0, ms=5, alpha=0.3, label=label)
    label = label and f"mean of {SCORE_WINDOW} episodes"
    axes.plot(x[SCORE_WINDOW - 1 :], compute_moving_average(scores), c=color, lw=2, label=label)


def plot_reference_lines(
    axes: Axes, scoring: Scoring, column: str, baselines: Mapping[str, Any]
) -> None:
    """Draw a horizontal line for each threshold and baseline of the score in `column`."""
    for threshold in scoring.thresholds:
        if threshold.score == column:
            label = f"{threshold.label}: {threshold.value}"
            axes.axhline(threshold.value, color="0.35", ls="--", lw=1, label=label)
    for key, (name, line_style) in BASELINE_STYLES.items():
        if column == "score" and key in baselines:
            label = f"{name}: {baselines[key]:.2f}"
            axes.axhline(baselines[key], color="0.35", ls=line_style, lw=1, label=label)


def get_score_label(scoring: Scoring, column: str, truncation_step: int | None) -> str:
    if truncation_step:
        return f"reward in the first {truncation_step:,} steps"
    return scoring.score_label if column == "score" else column.replace("_", " ")


def plot_diagnostics(path: Path, evaluations: Table) -> None:
    figure = Figure((10, 3))
    figure.subplots_adjust(0.06, 0.17, 0.98, 0.89, wspace=0.25)
    value_axes, loss_axes, saturation_axes = figure.subplots(1, 3)
    steps = evaluations["steps"]
    value_axes.plot(steps, evaluations["mean_q"], "o-", ms=4, label="critic's Q-value")
    value_axes.plot(steps, evaluations["earned"], "o-", ms=4, label="discounted return")
    value_axes.legend(frameon=False, loc="lower right")
    loss_axes.plot(steps, evaluations["critic_loss"], "o-", ms=4)
    loss_axes.set_ylim(bottom=0)
    saturation_axes.plot(steps, evaluations["saturated"], "o-", ms=4)
    saturation_axes.set_ylim(-0.03, 1.03)
    titles = "Value of the initial state", "Critic loss (a constant scores 1)", "Saturated actions"
    for axes, title in zip(figure.axes, titles, strict=True):
        axes.set_title(title, y=1, fontsize=10)
        axes.set_xlabel("steps")
        axes.locator_params(nbins=MAX_TICK_INTERVALS)
    save_figure(figure, path)


def save_figure(figure: Figure, path: Path) -> None:
    """Apply the common style, and write `figure` to `path` as a PNG file."""
    for legend in filter(None, map(Axes.get_legend, figure.axes)):
        for text in legend.get_texts():  # Agent and arm names are plain text, even with "$".
            text.set(text=text.get_text().strip(), parse_math=False)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        if axes.get_xlabel() == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    with open_atomic(path) as file:
        figure.savefig(file, format="png", dpi=110, pil_kwargs={"compress_level": 1})
