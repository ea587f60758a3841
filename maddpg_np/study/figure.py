"""A study's figure: every seed's curve by arm, the median curves, and the saved policies."""

import math
import textwrap
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from ..envs.scoring import Scoring
from ..evaluation.metrics import SCORE_WINDOW, compute_moving_average, get_truncation_step
from ..evaluation.plots import BASELINE_STYLES, get_score_label, plot_reference_lines, save_figure
from ..storage.tables import Table
from .metrics import COLLAPSED, POLICY_SCORE, ArmSummaries, make_reached_metric, rank_arms

Curve = tuple[np.ndarray, np.ndarray]  # x and y
MAX_ARM_PANELS = 12  # A larger study shows only the medians.
PANELS_PER_ROW = 3
MAX_RELATIVE_LENGTH = 2  # Limit of the x axis, as a multiple of the longest median run length.


class StudyFigure:
    """`tables` and `summaries` have one entry per run, which is empty if the run failed."""

    def __init__(
        self, tables: dict[str, list[Table]], summaries: ArmSummaries, scoring: Scoring
    ) -> None:
        self.tables = tables
        self.summaries = summaries
        self.scoring = scoring
        self.colors = {name: f"C{index}" for index, name in enumerate(tables)}
        self.labels = {name: textwrap.fill(name, 32) for name in tables}
        nonempty = [table for arm in tables.values() for table in arm if has_episodes(table)]
        min_episodes = min((len(table["score"]) for table in nonempty), default=0)
        self.window = min(SCORE_WINDOW, min_episodes // 2 + 1)
        self.truncation_step = next(filter(None, map(get_truncation_step, nonempty)), None)
        self.baselines = {}
        for key in BASELINE_STYLES:
            if values := [run[key] for runs in summaries.values() for run in runs if key in run]:
                self.baselines[key] = np.median(values)

    def save(self, path: Path, title: str) -> None:
        arm_count = len(self.tables)
        row_count = math.ceil(arm_count / PANELS_PER_ROW) if arm_count <= MAX_ARM_PANELS else 0
        heights = [0.6 + 3.4 * row_count, 2.4 + 0.35 * arm_count]
        figure = Figure((12, sum(heights)), layout="constrained")
        figure.suptitle(title, parse_math=False)
        top, bottom = figure.subfigures(2, height_ratios=heights, squeeze=False)[:, 0]
        if row_count:
            self.plot_arm_panels(top, row_count)
        median_axes, policy_axes = bottom.subplots(1, 2, width_ratios=(3, 2))
        self.plot_median_curves(median_axes)
        self.plot_policy_scores(policy_axes)
        save_figure(figure, path)

    def compute_curves(self, name: str, x_column: str, y_column: str) -> dict[int, Curve]:
        """Return the moving average of `y_column` by run index, for the runs with episodes."""
        return {
            index: (
                table[x_column][self.window - 1 :],
                compute_moving_average(table[y_column], self.window),
            )
            for index, table in enumerate(self.tables[name])
            if has_episodes(table)
        }

    def get_y_label(self, column: str) -> str:
        label = get_score_label(self.scoring, column, self.truncation_step)
        return f"{label}, mean of {self.window} episodes"

    def plot_arm_panels(self, figure: SubFigure, row_count: int) -> None:
        """Plot every seed's curve of the last score that the environment declares."""
        column = self.scoring.names[-1]
        x_column = self.scoring.x_axis_column
        curves = {name: self.compute_curves(name, x_column, column) for name in self.tables}
        # A run that never learns can have many times more episodes, and would squeeze the others.
        lengths = [[x[-1] for x, _ in arm.values()] for arm in curves.values() if arm]
        x_limit = MAX_RELATIVE_LENGTH * max(map(np.median, lengths), default=0)
        column_count = math.ceil(len(curves) / row_count)
        figure.subplots(row_count, column_count, sharex=True, sharey=True)
        for axes in figure.axes[len(curves) :]:
            axes.remove()
        for axes, name in zip(figure.axes, curves, strict=True):
            self.plot_seed_curves(axes, name, curves[name], x_limit)
            plot_reference_lines(axes, self.scoring, column, self.baselines)
        for axes in figure.axes[::column_count]:
            axes.set_ylabel(self.get_y_label(column))
        heading = "Each seed's training curve"
        if benchmark := self.scoring.benchmark:
            heading += (
                f", in black if it collapsed; the dashed line is {benchmark.label}'s "
                f"{benchmark.value}.\nThe {column.replace('_', ' ')} is "
                f"{self.scoring.descriptions[-1]}."
            )
        figure.suptitle(heading, fontsize=10)

    def plot_seed_curves(
        self, axes: Axes, name: str, curves: dict[int, Curve], x_limit: float
    ) -> None:
        runs = self.summaries[name]
        alpha = max(0.35, min(1, 2 / math.sqrt(len(runs))))
        for index, (x, y) in curves.items():
            shown = x <= x_limit
            if runs[index].get("collapsed"):
                axes.plot(x[shown], y[shown], color="black", lw=0.9, zorder=3)
            else:
                axes.plot(x[shown], y[shown], color=self.colors[name], lw=1.1, alpha=alpha)
        title = self.labels[name]
        if benchmark := self.scoring.benchmark:
            reached = make_reached_metric(benchmark).describe(runs)
            title += f"\n{reached}, {COLLAPSED.describe(runs)}"
        if failed_count := runs.count({}):
            title += f"\n{failed_count} failed, counted as the worst"
        axes.set_title(title, fontsize=11, parse_math=False)
        clipped_count = sum(x[-1] > x_limit for x, _ in curves.values())
        note = f" (runs that continue past the axis: {clipped_count})" if clipped_count else ""
        axes.set_xlabel(self.scoring.x_axis_column + note)
        axes.tick_params(labelbottom=True)

    def plot_median_curves(self, axes: Axes) -> None:
        """Plot against steps, because runs of equal length differ in their episode counts."""
        for index, name in enumerate(self.tables):
            if curves := list(self.compute_curves(name, "steps", "score").values()):
                line_style = ("-", "--", ":")[index // 10 % 3]  # The color cycle has 10 colors.
                x, y = compute_median_curve(curves)
                label = f" {self.labels[name]}"  # A leading "_" would hide it in the legend.
                axes.plot(x, y, line_style, color=self.colors[name], lw=2, label=label)
        plot_reference_lines(axes, self.scoring, "score", self.baselines)
        axes.set(xlabel="steps", ylabel=self.get_y_label("score"))
        axes.set_title("Median training curve", fontsize=10)
        if axes.lines:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)

    def plot_policy_scores(self, axes: Axes) -> None:
        names = rank_arms(self.summaries)
        for row, name in enumerate(names):
            scores = POLICY_SCORE.get_values(self.summaries[name])
            axes.plot(scores, [row] * len(scores), "o", c=self.colors[name], alpha=0.5, mew=0)
            axes.plot(np.median(scores), row, "|", c=self.colors[name], ms=16, mew=3)
        axes.set_yticks(range(len(names)), [self.labels[name] for name in names], parse_math=False)
        axes.set(ylim=(len(names) - 0.5, -0.5), xlabel="score on held-out episodes")
        axes.set_title("Saved policies and their median", fontsize=10)


def has_episodes(table: Table) -> bool:
    return len(table.get("score", ())) > 0


def compute_median_curve(curves: list[Curve]) -> Curve:
    """Return the median of the curves that have not ended, until half of them have ended."""
    x_start = max(x[0] for x, _ in curves)
    x_end = sorted(x[-1] for x, _ in curves)[(len(curves) - 1) // 2]
    x_values = np.linspace(min(x_start, x_end), x_end, 400)
    y_values = [np.interp(x_values, x, y, left=np.nan, right=np.nan) for x, y in curves]
    return x_values, np.nanmedian(y_values, axis=0)
