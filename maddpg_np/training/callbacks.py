"""Callbacks for episode statistics, evaluation, stopping, CSV logs and checkpoints."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from ..core.environment import Step
from ..core.state import add_prefix
from ..errors import MaddpgError
from ..evaluation.evaluator import Evaluator
from ..storage.checkpoint import write_state
from ..storage.tables import CsvLogger
from .best_policy import BestPolicyWriter
from .signals import DeferredSignals
from .state import RunState

StopReason = Literal["target", "length", "cap", "callback"]  # Stored as `ending` in summary.json.
UserCallback = Callable[[dict[str, float]], object]  # The `callback` argument of `train`.

LOG_INTERVAL_SECONDS = 0.2
CHECKPOINT_INTERVAL_SECONDS = 30.0
MAX_CHECKPOINT_TIME_FRACTION = 0.02


class Callback(Protocol):
    def on_step(self, step: Step | None) -> StopReason | None:
        """Called with None before the first step, then after each step. A reason stops training."""


class PeriodicCallback:
    """Calls `on_timer` at wall-clock intervals, first at `next_time`."""

    next_time = 0.0

    def on_step(self, step: Step | None) -> None:
        if time.monotonic() >= self.next_time:
            interval = self.on_timer()
            self.next_time = time.monotonic() + interval

    def on_timer(self) -> float:
        """Do the periodic work, and return the seconds until the next call."""
        raise NotImplementedError


class EpisodeStatisticsCallback:
    """Updates the elapsed time and the episode log."""

    def __init__(self, run: RunState) -> None:
        self.run = run
        self.start_time = time.perf_counter() - run.seconds

    def on_step(self, step: Step | None) -> None:
        if step is not None:
            run = self.run
            run.seconds = time.perf_counter() - self.start_time
            run.monitor.record_step(step, run.trainer.steps, run.seconds)


class CsvLogCallback(PeriodicCallback):
    """Appends new rows to episodes.csv and diagnostics.csv."""

    def __init__(self, run: RunState, run_directory: Path) -> None:
        self.loggers = [
            CsvLogger(run_directory / "episodes.csv", run.get_episodes),
            CsvLogger(run_directory / "diagnostics.csv", run.eval_log.get_table),
        ]

    def on_timer(self) -> float:
        self.flush()
        return LOG_INTERVAL_SECONDS

    def flush(self) -> None:
        for logger in self.loggers:
            logger.flush()


@dataclass
class EvalCallback:
    """Evaluates every `config.eval_every` steps and at the end, and saves the best policy."""

    run: RunState
    evaluator: Evaluator
    signals: DeferredSignals
    best_policy: BestPolicyWriter
    csv_logs: CsvLogCallback
    user_callback: UserCallback | None

    def on_step(self, step: Step | None) -> StopReason | None:
        run = self.run
        interval = 1 if run.trainer.progress >= 1 else run.config.eval_every
        if run.trainer.steps // interval > run.last_eval_step // interval and run.is_trained:
            row = self.evaluate_trainer()
            if self.user_callback and self.signals.call_interruptible(self.user_callback, row):
                return StopTrainingCallback(run).on_step(step) or "callback"
        return None

    def evaluate_trainer(self) -> dict[str, float]:
        """Evaluate and record the current policy. Return the row for the user's callback."""
        run = self.run
        trainer = run.trainer
        policy, result = self.signals.call_interruptible(self.evaluator.evaluate_trainer, trainer)
        score = result["score"]
        if run.config.target is not None and score >= run.config.target:
            # The score may be luck, so that of a larger evaluation replaces it.
            score = self.signals.call_interruptible(self.evaluator.confirm, policy)["score"]
            run.target_reached = score >= run.config.target
        self.best_policy.save_if_best(policy, score)

        values = result | {
            "steps": trainer.steps,
            "updates": trainer.maddpg.updates,
            "seconds": round(run.seconds, 3),
            "eval_score": result["score"],
        }
        row = {column: values[column] for column in run.eval_log.columns}
        run.eval_log.append(row.values())
        run.last_eval_step = trainer.steps
        self.csv_logs.flush()
        row |= {f"eval_{key}": result[key] for key in ("length", "success_rate") if key in result}
        return row | run.monitor.get_recent_metrics()


@dataclass
class StopTrainingCallback:
    """Stops early at a confirmed `config.target`, or else at the limit on steps or episodes."""

    run: RunState

    def on_step(self, step: Step | None) -> StopReason | None:
        if self.run.target_reached:
            return "target"
        if self.run.trainer.progress >= 1:
            return "length" if self.run.config.has_explicit_length else "cap"
        return None


@dataclass
class CheckpointCallback(PeriodicCallback):
    """Writes checkpoint.npz, and brings the policy and the CSV files up to date with it."""

    run: RunState
    path: Path
    best_policy: BestPolicyWriter
    csv_logs: CsvLogCallback
    next_time: float = field(default_factory=lambda: time.monotonic() + CHECKPOINT_INTERVAL_SECONDS)

    def on_timer(self) -> float:
        start_time = time.monotonic()
        try:
            self.save_checkpoint()
        except MaddpgError as error:
            if not isinstance(error.__cause__, PermissionError):  # Windows: it is open elsewhere.
                raise
        duration = time.monotonic() - start_time
        return max(CHECKPOINT_INTERVAL_SECONDS, duration / MAX_CHECKPOINT_TIME_FRACTION)

    def save_checkpoint(self) -> None:
        run = self.run
        state = run.state_dict() | add_prefix("env.", run.env.state_dict())
        write_state(self.path, state, run.trainer.maddpg)
        self.best_policy.save_if_unevaluated()
        self.csv_logs.flush()

    def save_after_error(self, error: BaseException) -> None:
        self.save_checkpoint()
        if not isinstance(error, MaddpgError | KeyboardInterrupt):  # Those have their own message.
            print(f"The run is saved, and can be resumed from {self.path.parent}", file=sys.stderr)
