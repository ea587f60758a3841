"""Console output: the settings at the start, progress during training, and the results."""

import time
from pathlib import Path
from typing import Any

from numba.core import event

from ..display import make_progress_bar, print_line
from ..evaluation.metrics import SCORE_WINDOW, find_threshold_episode, group_returns
from ..values import format_value, to_flag_name
from .callbacks import LOG_INTERVAL_SECONDS, PeriodicCallback
from .state import RunState

PROGRESS_LINE_INTERVAL_SECONDS = 30.0  # Where the progress bar is disabled.
PRINTED_SETTINGS = (
    "hidden", "layer_norm", "n_step", "actor_lr", "critic_lr", "noise", "action_penalty",
)  # fmt: skip


class Console(event.Listener):
    """Prints lines above the progress bar. While entered, it announces Numba's compilation."""

    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        self.has_announced_compilation = False
        self.bar = make_progress_bar(1, "", quiet=True)

    def __enter__(self) -> "Console":
        event.register("numba:compile", self)
        return self

    def __exit__(self, *_: object) -> None:
        event.unregister("numba:compile", self)
        self.bar.close()

    def on_start(self, _: object) -> None:
        if not self.has_announced_compilation:
            self.has_announced_compilation = True
            self.log("Numba is compiling for the first time, which takes a few seconds.")

    def on_end(self, _: object) -> None:
        """Required by Numba's Listener."""

    def log(self, *lines: str | None) -> None:
        """Print the lines that are not empty."""
        if not self.quiet:
            self.bar.clear()
            for line in filter(None, lines):
                print_line(line)


class ProgressCallback(PeriodicCallback):
    """Updates the progress bar, and announces the episode at which the environment is solved."""

    def __init__(self, run: RunState, console: Console) -> None:
        self.run = run
        self.console = console
        console.bar = make_progress_bar(1, "", console.quiet, min(run.trainer.progress, 1))
        self.next_line_time = time.monotonic() + PROGRESS_LINE_INTERVAL_SECONDS
        # With --init, the run that trained the networks solved the environment.
        self.unreached_threshold = None if run.config.init else run.env.scoring.solved
        self.checked_episode_count = 0

    def on_timer(self) -> float:
        run = self.run
        bar = self.console.bar
        self.check_solved()
        metrics = [f"episode {len(run.monitor)}"]
        if len(run.monitor):
            recent = run.monitor.log.get_table(-SCORE_WINDOW)
            for name in run.env.scoring.names:
                metrics.append(f"{name.removesuffix('_score')} {recent[name].mean():.2f}")
        if run.seconds:
            metrics.append(f"{run.trainer.steps / run.seconds:,.0f} steps/s")
        description = ", ".join(metrics)
        progress = min(run.trainer.progress, 1)
        bar.set_description_str(description, refresh=False)
        bar.update(progress - bar.n)
        if bar.disable and time.monotonic() >= self.next_line_time:
            self.next_line_time = time.monotonic() + PROGRESS_LINE_INTERVAL_SECONDS
            self.console.log(f"Step {run.trainer.steps:,} ({progress:.0%}): {description}")
        return LOG_INTERVAL_SECONDS

    def check_solved(self) -> None:
        if threshold := self.unreached_threshold:
            start = max(self.checked_episode_count - SCORE_WINDOW, 0)
            scores = self.run.get_episodes(start)[threshold.score]
            self.checked_episode_count = start + len(scores)
            if episode := find_threshold_episode(scores, threshold.value):
                self.unreached_threshold = None
                self.console.log(
                    f"Solved at episode {start + episode}, {self.run.env.display_name}: "
                    f"the mean score reached {threshold.value}."
                )

    def close(self) -> None:
        self.check_solved()
        self.console.bar.close()


def format_settings(run: RunState, run_directory: Path) -> list[str]:
    config = run.config
    maddpg = run.trainer.maddpg
    lines = [f"Training {config.variant} into {run_directory}"]
    for learner in maddpg.learners:
        names, *others = (maddpg.agents[index].name for index in learner.group)
        if len(others) == 1:
            names += f" and {others[0]} (one learner)"
        elif others:
            names += f" and {len(others)} more (one learner)"
        lines.append(f"  {names}: {learner.actor.agent}")
    lines.append(run.env.startup_message)

    horizon = f"{1 / (1 - config.gamma):,.0f} steps" if config.gamma < 1 else "unlimited"
    timeouts = "Values are bootstrapped at a time limit."
    if not config.bootstrap_timeouts:
        timeouts = "A time limit counts as termination, for observations that count the steps."
    lines.append(f"The discount is {config.gamma:g} (horizon: {horizon}). {timeouts}")
    flags = [f"{to_flag_name(n)} {format_value(getattr(config, n))}" for n in PRINTED_SETTINGS]
    lines.append(f"Settings: {' '.join(flags)}; all are in config.json.")

    limits = []
    if config.steps or not config.episodes:
        limits.append(f"{config.step_limit:,} steps")
    if config.episodes:
        limits.append(f"{config.episodes:,} episodes")
    if config.target is not None:
        limits.append(f"until the evaluation score reaches {config.target:g}")
    environments = "1 environment" if config.courts == 1 else f"{config.courts} environments"
    return [*lines, f"It runs on {environments} for {', or '.join(limits)}."]


def format_training_results(run: RunState, summary: dict[str, Any]) -> list[str]:
    counts = ", ".join(f"{summary[name]:,} {name}" for name in ("steps", "episodes", "updates"))
    lines = [f"{counts} in {summary['seconds']:.1f} s."]
    if summary["ending"] == "target":
        lines.append(f"Stopped early: two evaluations reached the target, {summary['target']:g}.")
    elif summary["ending"] == "callback":
        lines.append("The callback stopped training.")
    elif summary["target"] is not None:
        lines.append(f"It reached its limit before the target, {summary['target']:g}.")

    window = f"over {SCORE_WINDOW} episodes"
    if run.config.init:
        lines.append(f"The agents first learned in {run.config.init}, which has that curve.")
    elif (threshold := run.env.scoring.solved) and not summary[threshold.key]:
        lines.append(f"Not solved: that takes a mean score of {threshold.value} {window}.")
    for name in run.env.scoring.names:
        best, last = summary[f"best_{name}"], summary[f"last_{name}"]
        if best is not None:
            label = name.replace("_", " ")
            lines.append(f"Mean {label} {window}: best {best:.2f}, last {last:.2f}.")
    return lines


def format_policy_results(run: RunState, summary: dict[str, Any]) -> list[str]:
    lines = []
    if summary["cut_at"]:
        lines.append(
            f"Episodes were truncated at {summary['cut_at']:,} steps, "
            "so the scores are not full returns."
        )
    lines.append(
        f"The saved policy, from step {summary['policy_step']:,}, scores "
        f"{summary['policy_score']:.2f} over {summary['policy_episodes']} held-out episodes. "
        f"The random policy scores {summary['random_score']:.2f}, "
        f"and the no-op policy {summary['idle_score']:.2f}."
    )
    lines.append(
        f"Mean episode length: {summary['policy_length']:,.1f} steps "
        f"(random {summary['random_length']:,.1f}, no-op {summary['idle_length']:,.1f})."
    )
    if "policy_success_rate" in summary:
        lines.append(f"Success rate: {summary['policy_success_rate']:.0%}.")
    if summary["interests_differ"]:
        returns = group_returns(summary, run.monitor.return_columns, "policy_")
        values = ", ".join(f"{name} {value:.2f}" for name, value in returns.items())
        lines.append(f"Its returns: {values}.")
    if summary["competitive"]:
        lines.append("The agents' returns conflict, so the newest evaluated policy was saved.")
    elif summary["interests_differ"]:
        lines.append("The agents' returns show no conflict, so the best policy was saved.")
    return [*lines, summary["warning"]]
