"""Selection of the saved policy. The one on disk is never replaced by a worse one."""

import math
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..core.state import add_prefix
from ..evaluation.policy import Policy
from ..storage.checkpoint import write_state
from ..storage.export import export_critic, export_policy
from ..storage.files import Arrays, read_arrays, wrap_os_errors, wrap_parse_errors, write_arrays
from ..storage.tables import read_csv
from .state import LEARNERS_PREFIX, RunState

POLICY_FILES = "learners.npz", "critic.npz", "policy.npz"
UNEVALUATED = -math.inf  # The score of a policy that is saved before the first evaluation.
MIN_CONFLICT_Z_SCORE = 3.5


def returns_conflict(returns: np.ndarray) -> bool:
    """Return whether some agent's gain is the others' loss, from `returns` (episodes, agents).

    This is a sign test on the changes between consecutive episodes, so neither a learning trend nor
    a rare large reward affects it. An agent's return and the sum of the others' must move in
    opposite directions significantly more often, and over twice as often, as in the same one.
    """
    changes = np.diff(returns, axis=0)
    products = changes * (changes.sum(axis=1, keepdims=True) - changes)
    opposite_count = np.count_nonzero(products < 0, axis=0)
    same_count = np.count_nonzero(products > 0, axis=0)
    threshold = np.maximum(same_count, MIN_CONFLICT_Z_SCORE * np.sqrt(opposite_count + same_count))
    return bool(np.any(opposite_count - same_count > threshold))


def is_competitive(run: RunState) -> bool:
    """Return whether the agents compete, so that a higher mean return does not mean better play."""
    if run.env.is_competitive or run.env.scoring.cooperative:
        return run.env.is_competitive
    episodes = run.get_episodes()
    returns = [episodes[column] for column in run.monitor.return_columns]
    return returns_conflict(np.column_stack(returns))


class BestPolicyWriter:
    """Saves the policy with the highest score, or in a competitive run the newest evaluated one.

    policy.npz stores its own score and step, so resuming an older checkpoint cannot roll it back.
    Each file is written as NAME-pending.npz and then renamed. On Windows the rename fails while
    another process has NAME.npz open, and is retried at each evaluation and checkpoint.
    """

    def __init__(self, run: RunState, run_directory: Path) -> None:
        self.run = run
        self.run_directory = run_directory
        self.policy: Arrays = {}
        self.score = UNEVALUATED
        self.step = -1
        for path in (self.get_pending_path("policy.npz"), run_directory / "policy.npz"):
            if path.exists():
                self.read_policy(path)
                break

    def read_policy(self, path: Path) -> None:
        self.policy = read_arrays(path)
        with wrap_parse_errors(path):
            Policy(self.policy)  # Validates the arrays.
            if "step" in self.policy:
                self.score = float(self.policy["eval_score"])
                self.step = int(self.policy["step"])
            else:  # Formats 1 and 2 saved the policy of the last best evaluation.
                log = read_csv(self.run_directory / "diagnostics.csv")
                rows = zip(log["eval_score"].tolist(), map(int, log["steps"]), strict=True)
                self.score, self.step = max(rows, default=(UNEVALUATED, 0))

    def save_if_best(self, policy: Arrays, score: float) -> None:
        step = self.run.trainer.steps
        if self.score > UNEVALUATED and is_competitive(self.run):
            is_best = step >= self.step
        else:
            is_best = (score, step) >= (self.score, self.step)
        if is_best:
            self.save_policy(policy, score)
        self.rename_pending_files()

    def save_if_unevaluated(self) -> None:
        """Until a policy has been evaluated, save the newest one."""
        trainer = self.run.trainer
        if self.run.is_trained and self.score == UNEVALUATED and trainer.steps > self.step:
            self.save_policy(export_policy(trainer.maddpg), UNEVALUATED)
        self.rename_pending_files()

    def save_policy(self, policy: Arrays, score: float) -> None:
        """Write `policy`, with the critics and the learners of the same step."""
        maddpg = self.run.trainer.maddpg
        step = self.run.trainer.steps
        learners_path, critic_path, policy_path = map(self.get_pending_path, POLICY_FILES)
        write_state(learners_path, add_prefix(LEARNERS_PREFIX, maddpg.state_dict()), maddpg)
        if critic := export_critic(maddpg):
            write_arrays(critic_path, critic)
        else:
            with wrap_os_errors("remove", stale_path := self.run_directory / "critic.npz"):
                stale_path.unlink(missing_ok=True)
        write_arrays(policy_path, policy | {"step": step, "eval_score": score})
        self.policy = policy
        self.score = score
        self.step = step

    def get_pending_path(self, name: str) -> Path:
        return self.run_directory / name.replace(".npz", "-pending.npz")

    def rename_pending_files(self) -> dict[Path, Path]:
        """Return each file that is still locked, with the pending file that holds its content."""
        paths = {self.run_directory / name: self.get_pending_path(name) for name in POLICY_FILES}
        for path, pending_path in paths.items():
            with wrap_os_errors("write", path), suppress(FileNotFoundError, PermissionError):
                pending_path.replace(path)
        return {path: pending_path for path, pending_path in paths.items() if pending_path.exists()}
