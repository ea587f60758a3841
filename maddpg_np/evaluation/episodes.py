"""The log of training episodes."""

import math
from array import array
from collections import deque
from collections.abc import Iterable

import numpy as np

from ..core.environment import Step
from ..core.jit import compiled
from ..core.state import StateDict, load_array
from ..envs.base import VectorEnv
from ..storage.tables import Table
from .metrics import RETURN_PREFIX, SCORE_WINDOW


class TableLog:
    """An append-only table of floats."""

    def __init__(self, columns: list[str]) -> None:
        self.columns = columns
        self.values = array("d")  # Row-major.

    def __len__(self) -> int:
        return len(self.values) // len(self.columns)

    def append(self, row: Iterable[float]) -> None:
        self.values.extend(row)

    def get_table(self, start: int = 0, stop: int | None = None) -> Table:
        """Return a copy of rows[start:stop], by column."""
        width = len(self.columns)
        rows = np.reshape(self.values[start * width : stop and stop * width], (-1, width))
        return dict(zip(self.columns, rows.T, strict=True))

    def state_dict(self) -> StateDict:
        return {"values": np.array(self.values)}

    def load_state_dict(self, state: StateDict) -> None:
        rows = np.asarray(state["values"], float).reshape(-1, len(self.columns))
        self.values = array("d", rows.tobytes())


class EpisodeMonitor:
    """Accumulates the rewards of every environment, and logs a row for each finished episode."""

    def __init__(self, env: VectorEnv) -> None:
        self.scoring = env.scoring
        self.return_columns = [RETURN_PREFIX + agent.name for agent in env.agents]
        self.log = TableLog(
            ["episode", "steps", "seconds", "length", *env.scoring.names, *self.return_columns]
        )
        # For each environment: the length, the sum of each step's largest reward, and the returns.
        self.current_totals = np.zeros((env.num_envs, 2 + len(env.agents)))
        self.recent_successes: deque[float] = deque(maxlen=SCORE_WINDOW)  # Not checkpointed.

    def __len__(self) -> int:
        return len(self.log)

    def record_step(self, step: Step, total_steps: int, seconds: float) -> None:
        """Accumulate `step`, and log the episodes that it finishes, in environment order."""
        any_done = accumulate_step(self.current_totals, step.reward, step.active, step.done)
        if step.unscored is not None:
            self.discard_unfinished(step.unscored)
        if not any_done:
            return
        for env_index in step.done.nonzero()[0].tolist():
            length, max_reward_sum, *returns = self.current_totals[env_index].tolist()
            self.current_totals[env_index] = 0
            scores = self.scoring.compute_scores(returns, max_reward_sum)
            row = [len(self) + 1, total_steps, round(seconds, 3), length, *scores, *returns]
            self.log.append(row)
            self.recent_successes.append(get_success(step, env_index))

    def discard_unfinished(self, env_mask: np.ndarray) -> None:
        """Discard the episodes in progress in the environments where `env_mask` is true."""
        self.current_totals[env_mask] = 0

    def get_recent_metrics(self) -> dict[str, float]:
        """Return means over the last SCORE_WINDOW episodes, which are NaN before the first one."""
        recent = self.log.get_table(-SCORE_WINDOW)
        metrics = {
            f"train_{name}": float(recent[name].mean()) if len(self) else math.nan
            for name in ("score", "length")
        }
        if not np.isnan(self.recent_successes).all():
            metrics["train_success_rate"] = float(np.nan_to_num(self.recent_successes).mean())
        return metrics

    def state_dict(self) -> StateDict:
        return {"running": self.current_totals, "log.values": self.log.state_dict()["values"]}

    def load_state_dict(self, state: StateDict) -> None:
        load_array(self.current_totals, state, "running")
        self.log.load_state_dict({"values": state["log.values"]})


def get_success(step: Step, env_index: int) -> float:
    """Return info["is_success"] of an episode that `step` ends, or NaN if it is not reported.

    Some environments set the key only on success, so a rate counts NaN as a failure.
    """
    return math.nan if step.success is None else float(step.success[env_index])


@compiled
def accumulate_step(
    totals: np.ndarray, reward: np.ndarray, active: np.ndarray, done: np.ndarray
) -> bool:
    """Add one step to `totals`, and return whether any episode has ended."""
    any_done = False
    for env_index in range(len(reward)):
        max_reward = reward[env_index, 0]
        any_active = False
        for agent in range(reward.shape[1]):
            totals[env_index, 2 + agent] += reward[env_index, agent]
            if reward[env_index, agent] > max_reward:
                max_reward = reward[env_index, agent]
            any_active |= active[env_index, agent]
        totals[env_index, 0] += any_active
        totals[env_index, 1] += max_reward
        any_done |= done[env_index]
    return any_done
