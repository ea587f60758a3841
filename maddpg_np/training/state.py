"""Everything that a checkpoint holds: the trainer, the environment, the logs and the counters."""

import math
from typing import Any

import numpy as np

from ..config import Config
from ..core.state import StateDict, collect_state, load_components, select_prefix
from ..core.trainer import Trainer
from ..envs.base import VectorEnv
from ..errors import MaddpgError
from ..evaluation.episodes import EpisodeMonitor, TableLog
from ..evaluation.evaluator import DIAGNOSTICS
from ..storage.checkpoint import ARCHITECTURE_SETTINGS, Checkpoint
from ..storage.files import wrap_parse_errors
from ..storage.tables import Table
from ..values import AUTO, format_config_diff

LEARNERS_PREFIX = "trainer.maddpg."  # The part of the state that learners.npz holds.
SETTINGS_CHANGEABLE_ON_RESUME = (
    "steps", "episodes", "max_steps", "target", "eval_every", "eval_episodes",
    "env", "init", "workers",
)  # fmt: skip


class RunState:
    """The state that the callbacks share. `config` is resolved."""

    def __init__(
        self, config: Config, env: VectorEnv, eval_env: VectorEnv, baselines: dict[str, Any]
    ) -> None:
        self.config = config
        self.env = env
        self.eval_env = eval_env
        self.baselines = baselines
        self.trainer = Trainer(config, env.agents, env.reset(config.seed))
        self.monitor = EpisodeMonitor(env)
        score_columns = ["eval_score", *self.monitor.return_columns]
        self.eval_log = TableLog(["steps", "updates", "seconds", *DIAGNOSTICS, *score_columns])
        self.seconds = 0.0  # Time in the training loop, summed over resumes.
        self.last_eval_step = 0
        self.target_reached = False

    @property
    def is_trained(self) -> bool:
        return bool(self.trainer.maddpg.updates or self.config.init)

    def get_episodes(self, start: int = 0) -> Table:
        """Return the episode log from row `start`. The last step can exceed `config.episodes`."""
        return self.monitor.log.get_table(start, self.config.episodes)

    def get_components(self) -> dict[str, Any]:
        return {"trainer": self.trainer, "episodes": self.monitor, "tests": self.eval_log}

    def state_dict(self) -> StateDict:
        """Return the state without that of `env`, whose keys vary from step to step."""
        return {
            "seconds": self.seconds,
            "tested_at": self.last_eval_step,
            "target_reached": self.target_reached,
            **collect_state(self.get_components()),
        }

    def load_state_dict(self, state: StateDict) -> None:
        self.seconds = float(state["seconds"])
        self.last_eval_step = int(state["tested_at"])
        self.target_reached = bool(state["target_reached"])
        load_components(self.get_components(), state)
        self.trainer.episodes = len(self.monitor)  # Formats 1 to 3 did not store this count.

    def load_checkpoint(self, checkpoint: Checkpoint, is_extended: bool) -> None:
        """Restore `checkpoint`. With `is_extended`, the limits must exceed what it has done."""
        saved, settings = checkpoint.settings, self.config.settings()
        added_settings = [name for name, value in saved.items() if value == AUTO]
        ignored = *SETTINGS_CHANGEABLE_ON_RESUME, *added_settings
        if differences := format_config_diff(saved, settings, *ignored):
            raise MaddpgError(f"{checkpoint.path} does not match config.json: {differences}")
        state = checkpoint.pop_state(self.trainer.maddpg, self.state_dict())
        if is_extended or any(saved[name] != settings[name] for name in ("steps", "episodes")):
            with wrap_parse_errors(checkpoint.path):
                self.check_new_limit(state)
        own_state = {key: value for key, value in state.items() if not key.startswith("env.")}
        checkpoint.load_into(self, own_state)
        self.target_reached &= saved["target"] == self.config.target

        # Discard the unfinished episode of each environment that could not be restored.
        obs = self.env.load_state_dict(select_prefix("env.", state))
        was_reset = (obs != self.trainer.obs).any(axis=1)
        self.trainer.replay.flush_n_step(was_reset)
        self.monitor.discard_unfinished(was_reset)
        self.trainer.obs = obs

    def check_new_limit(self, state: StateDict) -> None:
        steps = int(state["trainer.steps"])
        episodes = np.size(state["episodes.log.values"]) // len(self.monitor.log.columns)
        if steps >= self.config.step_limit or episodes >= (self.config.episodes or math.inf):
            raise MaddpgError(
                "--steps and --episodes are totals, "
                f"and the run has done {steps:,} steps and {episodes:,} episodes"
            )

    def load_learners(self, source: Checkpoint) -> None:
        """Start from another run's networks, optimizers and normalization, for `--init`."""
        names = [name for name in ARCHITECTURE_SETTINGS if name != "share"]
        saved = {name: source.settings[name] for name in names}
        settings = {name: getattr(self.config, name) for name in names}
        if differences := format_config_diff(saved, settings):
            raise MaddpgError(f"--init: {source.path} has another architecture: {differences}")
        maddpg = self.trainer.maddpg
        state = source.pop_state(maddpg, self.state_dict())
        source.load_into(maddpg, select_prefix(LEARNERS_PREFIX, state) | {"updates": 0})
        self.last_eval_step = -1  # Evaluate at step 0, so that no worse policy is saved.
