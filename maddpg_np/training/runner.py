"""The runner: the training loop with its callbacks, the final evaluation and the final files."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ..config import Config
from ..core.environment import Step
from ..core.trainer import Trainer
from ..display import format_html_image
from ..errors import MaddpgError
from ..evaluation.baselines import get_training_warning
from ..evaluation.evaluator import Evaluator
from ..evaluation.metrics import get_truncation_step, returns_differ, summarize_training
from ..storage.config_file import write_config
from ..storage.files import write_json
from ..storage.tables import Table
from ..values import format_html_table
from .best_policy import BestPolicyWriter, is_competitive
from .callbacks import (
    Callback,
    CheckpointCallback,
    CsvLogCallback,
    EpisodeStatisticsCallback,
    EvalCallback,
    StopReason,
    StopTrainingCallback,
    UserCallback,
)
from .console import (
    Console,
    ProgressCallback,
    format_policy_results,
    format_settings,
    format_training_results,
)
from .plot_worker import PlotWorker
from .signals import DeferredSignals
from .state import RunState

MAX_FINISHED_REPLAY_BYTES = 24 * 10**6  # Replay buffer size in a finished run's checkpoint.


@dataclass(frozen=True)
class Result:
    """The return value of `train` and `resume`. It is path-like, and stands for `folder`."""

    folder: Path  # The run directory.
    summary: dict[str, Any]  # The content of summary.json.
    episodes: Table = field(repr=False)  # The columns of episodes.csv.

    def __fspath__(self) -> str:
        return str(self.folder)

    def _repr_html_(self) -> str:
        """Return the learning curve and the summary, for a notebook."""
        rows = [
            (key, round(value, 3) if isinstance(value, float) else value)
            for key, value in self.summary.items()
        ]
        return format_html_image(self.folder / "curve.png") + format_html_table(rows)


def run_training(
    trainer: Trainer, env_step: Callable[[np.ndarray], Step], callbacks: Sequence[Callback]
) -> StopReason:
    """Run the training loop until a callback returns a reason to stop.

    The callbacks also run before the first step, because a resumed run may already be finished, or
    may have been interrupted during an evaluation.
    """
    steps = chain([None], trainer.train(env_step))
    while True:
        step = next(steps)
        for callback in callbacks:
            if stop_reason := callback.on_step(step):
                return stop_reason


class Runner:
    """Connects the callbacks of one `train` or `resume` call. The caller locks `run_directory`."""

    def __init__(
        self, run: RunState, run_directory: Path, console: Console, callback: UserCallback | None
    ) -> None:
        self.run = run
        self.run_directory = run_directory
        self.console = console
        self.best_policy = BestPolicyWriter(run, run_directory)
        self.csv_logs = CsvLogCallback(run, run_directory)
        self.checkpoints = CheckpointCallback(
            run, run_directory / "checkpoint.npz", self.best_policy, self.csv_logs
        )
        self.signals = DeferredSignals(run_directory, self.checkpoints.save_after_error)
        self.evaluator = Evaluator(run.config, run.eval_env, run.baselines)
        self.evaluations = EvalCallback(
            run, self.evaluator, self.signals, self.best_policy, self.csv_logs, callback
        )
        self.plots = PlotWorker(run, run_directory)

    def complete_run(self, user_config: Config, keep_checkpoint: bool) -> Result:
        """Train to the end, evaluate the saved policy, and write the final files."""
        run = self.run
        summary_path = self.run_directory / "summary.json"  # Exists only for a finished run.
        first_step = run.trainer.steps
        with self.signals, closing(self.plots):
            summary_path.unlink(missing_ok=True)
            write_config(self.run_directory / "config.json", run.config, user_config)
            if not self.checkpoints.path.exists():
                self.checkpoints.save_checkpoint()
            try:
                summary = summarize_run(run, self.train_agents(), self.best_policy.step)
                self.console.log(*format_training_results(run, summary))
                self.plots.submit_plots(summary)
                summary = self.add_final_evaluation(summary)
            except MaddpgError as error:
                raise MaddpgError(
                    f"at step {run.trainer.steps:,}: {error}; "
                    f"{self.run_directory} keeps the last good checkpoint"
                ) from error

            if keep_checkpoint:
                if run.trainer.steps > first_step:
                    run.trainer.replay.trim_to_bytes(MAX_FINISHED_REPLAY_BYTES)
                self.checkpoints.save_checkpoint()
            self.finish_files()
            write_json(summary_path, summary)
            if not keep_checkpoint:
                self.checkpoints.path.unlink(missing_ok=True)
            self.log_results(summary)
        return Result(self.run_directory, summary, run.get_episodes())

    def train_agents(self) -> StopReason:
        run = self.run
        self.console.log(*format_settings(run, self.run_directory))
        with closing(ProgressCallback(run, self.console)) as progress:
            callbacks: list[Callback] = [
                EpisodeStatisticsCallback(run),
                self.evaluations,
                StopTrainingCallback(run),
                self.csv_logs,
                self.checkpoints,
                progress,
                self.plots,
            ]
            env_step = partial(self.signals.call_interruptible, run.env.step)
            stop_reason = run_training(run.trainer, env_step, callbacks)
        if not self.best_policy.policy:  # The run ended in its warm-up, or policy.npz was deleted.
            self.checkpoints.save_checkpoint()
        if not run.is_trained:
            raise MaddpgError(
                "nothing was learned, as the run ended before its first update; train for "
                f"longer, or lower --warmup-steps {run.config.warmup_steps}"
            )
        return stop_reason

    def add_final_evaluation(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Return `summary` with the saved policy's scores on held-out episodes, and any warning."""
        evaluate = self.evaluator.evaluate_saved_policy
        policy = self.best_policy.policy
        result = self.signals.call_interruptible(evaluate, policy, self.run.trainer.steps)
        summary = summary | {"cut_at": result.pop("cut_at") or summary["cut_at"]}
        summary |= {f"policy_{key}": value for key, value in result.items()}
        warning = get_training_warning(summary, self.run.eval_log.get_table()["eval_score"])
        return summary | {"warning": warning or None}

    def finish_files(self) -> None:
        copies = {logger.path: logger.finish() for logger in self.csv_logs.loggers}
        for path, copy in (copies | self.best_policy.rename_pending_files()).items():
            if copy:
                self.console.log(f"Another program holds {path} open; its content is in {copy}")
        self.plots.wait_for_plots()

    def log_results(self, summary: dict[str, Any]) -> None:
        lines = format_policy_results(self.run, summary)
        if any(key.endswith("_draws") for key in self.best_policy.policy):
            lines.append("It samples discrete actions, which scored higher than greedy ones.")
        if not (self.run_directory / "critic.npz").exists():
            lines.append("There is no critic.npz; learners.npz or the checkpoint has the critics.")
        files = "policy.npz, curve.png, diagnostics.png and the rest"
        self.console.log(*lines, f"{files} are in {self.run_directory}")


def summarize_run(run: RunState, stop_reason: StopReason, policy_step: int) -> dict[str, Any]:
    """Return the entries of summary.json that do not depend on the final evaluation."""
    episodes = run.get_episodes()
    has_unequal_returns = returns_differ(episodes) or returns_differ(run.eval_log.get_table())
    return {
        "steps": run.trainer.steps,
        "updates": run.trainer.maddpg.updates,
        "seconds": round(run.seconds, 3),
        "ending": stop_reason,
        "target": run.config.target,
        **summarize_training(episodes),
        "cut_at": get_truncation_step(episodes),
        "interests_differ": has_unequal_returns and not run.env.scoring.cooperative,
        "competitive": is_competitive(run),
        **run.baselines,
        "policy_step": policy_step,
    }
