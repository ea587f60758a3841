"""Default hyperparameters, and the function that resolves a user's Config against them."""

import math
from dataclasses import replace
from typing import NamedTuple

from .config import SETTINGS, Config
from .errors import MaddpgError
from .values import AUTO, Settings, format_value

DEFAULTS: Settings = {
    "variant": "maddpg",
    "target": None,
    "hidden": (128, 128),
    "actor_hidden": None,
    "noise": 0.4,
    "max_steps": 300_000,
    "share": None,
    "layer_norm": True,
    "update_every": None,
    "updates_per_episode": None,
    "warmup_steps": 2000,
    "random_steps": 2000,
    "replay_size": 100_000,
    "actor_lr": 1e-3,
    "critic_lr": 1.5e-3,
    "lr_decay": True,
    "noise_decay": 1.0,
    "penalty_decay": 2.0,
    "weight_decay": 0.05,
    "tau": 0.04,
    "action_scale": 1.0,
    "action_penalty": 0.2,
    "noise_memory": 0.7,
    "eval_episodes": 50,
    "final_episodes": 400,
}
# The regularization that stabilizes learning over long episodes only slows it in short ones.
SHORT_EPISODE_DEFAULTS: Settings = {
    "layer_norm": False,
    "critic_lr": 3e-3,
    "weight_decay": 0.0,
    "action_penalty": 0.02,
}
TENNIS_DEFAULTS: Settings = {  # docs/results.md gives the reasons.
    "variant": "improved",
    "hidden": (64, 64),
    "actor_hidden": (32, 32),
    "noise": 0.28,
    "max_steps": 320_000,
    "courts": 32,
    "updates_per_episode": 6.0,
    "warmup_steps": 1000,
    "random_steps": 1000,
    "replay_size": 1_000_000,
    "n_step": 4,
    "actor_lr": 2.5e-4,
    "critic_lr": 2.2e-3,
    "noise_decay": 2.0,
    "penalty_decay": 0.0,
    "tau": 0.06,
    "action_scale": 3.0,
    "action_penalty": 0.4,
    "eval_episodes": 50,
    "final_episodes": 100,
}
# The course's Unity build has one environment, whose steps take far longer than updates.
UNITY_TENNIS_DEFAULTS: Settings = TENNIS_DEFAULTS | {
    "noise": 0.2,
    "max_steps": 200_000,
    "updates_per_episode": 30.0,
    "eval_episodes": 10,
    "final_episodes": 20,
}
TEXTBOOK_DEFAULTS: Settings = {  # The plain algorithm, with its usual hyperparameters.
    "gamma": 0.99,
    "actor_hidden": None,
    "noise": 0.1,
    "max_steps": 400_000,
    "layer_norm": False,
    "update_every": 4.0,
    "replay_size": 400_000,
    "n_step": 1,
    "actor_lr": 1e-3,
    "critic_lr": 1e-3,
    "lr_decay": False,
    "weight_decay": 0.0,
    "tau": 0.01,
    "action_scale": 1.0,
    "action_penalty": 0.01,
    "noise_memory": 0.0,
}
FINE_TUNING_DEFAULTS: Settings = {  # With --init.
    "noise": 0.1,
    "actor_lr": 1e-4,
    "critic_lr": 5e-4,
    "random_steps": 0,
}
# A source that gives the first setting of a pair discards earlier sources' values of the second.
SUPERSEDES = {
    "hidden": "actor_hidden",
    "update_every": "updates_per_episode",
    "updates_per_episode": "update_every",
}

MAX_WARMUP_FRACTION = 0.2  # Of the run's length.
MAX_SHORT_EPISODE_STEPS = 30
MAX_N_STEP_ACTION_DIM = 16  # Above this, exploration noise dominates an n-step return.


class EnvProperties(NamedTuple):
    """What an environment declares, and what its baseline episodes show."""

    default_overrides: Settings  # Includes `courts`, its number of parallel environments.
    max_action_size: int = 0  # Over the agents with continuous actions.
    episode_length: float = 0  # The mean.
    time_limit: float = math.inf  # The step at which episodes end at the latest, if one was seen.
    truncates: bool = False  # Episodes that reach the time limit are truncated, not terminated.
    observes_time: bool = False  # The observation shows how many steps the episode has lasted.
    has_final_payout: bool = False  # The reward at the time limit is far above the average one.
    has_constant_reward: bool = False  # The rewards' mean is far above their standard deviation.

    @property
    def bootstraps_timeouts(self) -> bool:
        """A time limit that the agent observes is part of the problem (Pardo et al., 2018).

        The exception is a large constant in every reward. The values would then mostly measure the
        remaining time, and the critic could not resolve the effect of the actions.
        """
        return not self.observes_time or self.has_constant_reward


def choose_horizon(properties: EnvProperties) -> tuple[float, int]:
    """Return the effective horizon 1 / (1 - gamma) in steps, and the length of n-step returns."""
    time_limit = properties.time_limit
    if time_limit == math.inf:
        return 100, 3
    if properties.truncates and properties.bootstraps_timeouts:
        # Values bootstrap past the time limit, from states that short episodes rarely cover.
        return min(time_limit, 10 if time_limit <= MAX_SHORT_EPISODE_STEPS else 100), 3
    if properties.has_final_payout:
        # The payout must reach the first step with most of its weight, in about 30 backups.
        return max(time_limit, 300), max(int(time_limit) // 30, 3)
    return 100, 3


def infer_defaults(properties: EnvProperties) -> Settings:
    """Return the defaults that follow from an environment's spaces and baseline episodes."""
    horizon, n_step = choose_horizon(properties)
    defaults: Settings = {
        "gamma": round(1 - 1 / max(horizon, 2), 4),
        "bootstrap_timeouts": properties.bootstraps_timeouts,
        "n_step": 1 if properties.max_action_size > MAX_N_STEP_ACTION_DIM else n_step,
    }
    if properties.time_limit <= MAX_SHORT_EPISODE_STEPS:
        defaults |= SHORT_EPISODE_DEFAULTS
    return defaults


def resolve_config(user_config: Config, properties: EnvProperties) -> Config:
    """Return `user_config` with a value for every setting that it leaves at AUTO."""
    user_values = {name: value for name, value in user_config.settings().items() if value != AUTO}
    sources = [  # Each one overrides those before it.
        DEFAULTS,
        infer_defaults(properties),
        properties.default_overrides,
        TEXTBOOK_DEFAULTS if user_config.preset == "textbook" else {},
        FINE_TUNING_DEFAULTS if user_config.init else {},
        user_values,
    ]
    values: Settings = {}
    for source in sources:
        values |= {SUPERSEDES[name]: None for name in source if name in SUPERSEDES}
        values |= source
    values |= fit_to_run_length(values, properties.episode_length) | user_values
    config = replace(user_config, **values)

    if config.update_every and config.updates_per_episode:
        raise MaddpgError("--update-every and --updates-per-episode conflict; set one to none")
    min_replay_size = config.courts * config.n_step  # Pending n-step transitions must all fit.
    if config.replay_size < min_replay_size:
        raise MaddpgError(
            f"--replay-size must be at least --courts times --n-step, {min_replay_size}"
        )
    return config


def fit_to_run_length(values: Settings, episode_length: float) -> Settings:
    """Return a warm-up that fits into the run, and an interval that gives about ten evaluations."""
    step_count = values["steps"] or values["max_steps"]
    eval_every = max(math.ceil(step_count / 10), round(4 * episode_length))
    if values["episodes"] and episode_length:
        step_count = min(step_count, values["episodes"] * episode_length)
    max_warmup_steps = int(MAX_WARMUP_FRACTION * step_count) + 1
    return {
        "warmup_steps": min(values["warmup_steps"], max_warmup_steps),
        "random_steps": min(values["random_steps"], max_warmup_steps),
        "eval_every": eval_every,
    }


def format_default(name: str) -> str:
    """Describe a setting's default, and each override of it, for `--help`."""
    overrides = {
        "short episodes": SHORT_EPISODE_DEFAULTS,
        "Tennis": TENNIS_DEFAULTS,
        "textbook": TEXTBOOK_DEFAULTS,
        "with --init": FINE_TUNING_DEFAULTS,
    }
    texts = [format_value(DEFAULTS.get(name, SETTINGS[name].default))]
    for label, values in overrides.items():
        if name in values:
            texts.append(f"{label}: {format_value(values[name])}")
    return "; ".join(texts)
