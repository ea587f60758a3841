"""The settings of a run. Each field of Config is also a flag: `batch_size` is `--batch-size`."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, get_args

from .env_spec import EnvSpec
from .errors import MaddpgError
from .value_types import Boolean, Choice, Directory, Env, EnvArgs, Float, Integer, ValueType, Widths
from .values import AUTO, Settings, format_html_table, to_flag_name

VARIANTS = ("ddpg", "maddpg", "improved")
MAX_EVAL_EPISODES = 10**6
MAX_ARMS = 100  # per study
MAX_VALUE_LENGTH = 100_000  # characters
# threadpoolctl cannot limit Apple's Accelerate, which reads this when NumPy is imported.
SINGLE_THREAD_ENVIRONMENT = {"VECLIB_MAXIMUM_THREADS": "1"}


def setting(default: Any, value_type: ValueType, help_text: str, *known_as: str) -> Any:
    """Declare a field. `known_as` has its Stable-Baselines3 and CleanRL names, for suggestions."""
    metadata = {"type": value_type, "help": help_text, "known_as": known_as}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The user's settings. defaults.resolve_config fills in those that are left at AUTO."""

    variant: str = setting(AUTO, Choice(*VARIANTS), "critic architecture", "algo")
    env: EnvSpec = setting(
        AUTO, Env(), "tennis (auto), gymnasium:ID, pettingzoo:MODULE or unity:PATH", "env_id"
    )
    env_args: Mapping[str, Any] = setting(
        None, EnvArgs(), "keyword argument for the environment; repeatable", "env_kwargs"
    )
    seed: int = setting(0, Integer(0, 2**32 - 1), "random seed of the whole run")
    steps: int | None = setting(
        None, Integer(1), "total timesteps, summed over all environments", "total_timesteps"
    )
    episodes: int | None = setting(None, Integer(1), "total training episodes", "max_episodes")
    target: float | None = setting(
        AUTO, Float(-1e12), "evaluation reward threshold for early stopping", "reward_threshold"
    )
    init: str | None = setting(None, Directory(), "run to fine-tune; --env defaults to that run's")
    preset: str = setting("tuned", Choice("tuned", "textbook"), "set of default hyperparameters")
    gamma: float = setting(AUTO, Float(0, 1), "discount factor; auto follows the episode length")
    hidden: tuple[int, ...] = setting(AUTO, Widths(), "widths of 2 to 8 hidden layers", "net_arch")
    noise: float = setting(
        AUTO, Float(), "standard deviation of the noise on actions in [-1, 1]", "exploration_noise"
    )

    max_steps: int = setting(AUTO, Integer(1), "total timesteps without --steps or --episodes")
    courts: int = setting(
        AUTO, Integer(1, 4096), "number of parallel environments", "num_envs", "n_envs"
    )
    workers: int = setting(AUTO, Integer(0, 4096), "environment worker processes; 0 uses none")
    share: bool | None = setting(
        AUTO, Boolean(), "parameter sharing between all agents; none shares within each agent type"
    )
    actor_hidden: tuple[int, ...] | None = setting(
        AUTO, Widths(), "widths of the actor's hidden layers; none uses --hidden"
    )
    action_scale: float = setting(
        AUTO, Float(1e-9), "scale of the agent's own action at the critic's input"
    )
    layer_norm: bool = setting(AUTO, Boolean(), "layer normalization before the critic's output")
    batch_size: int = setting(128, Integer(1), "minibatch size of each learner")
    update_every: float | None = setting(
        AUTO, Float(0.01), "timesteps per gradient step; none is half of --courts", "train_freq"
    )
    updates_per_episode: float | None = setting(
        AUTO, Float(0.001), "gradient steps per episode; replaces --update-every", "gradient_steps"
    )
    warmup_steps: int = setting(AUTO, Integer(1), "timesteps before updates", "learning_starts")
    replay_size: int = setting(AUTO, Integer(1), "replay buffer size in timesteps", "buffer_size")
    n_step: int = setting(AUTO, Integer(1, 1000), "length of the n-step return")
    actor_lr: float = setting(AUTO, Float(), "learning rate of the actor", "learning_rate", "lr")
    critic_lr: float = setting(AUTO, Float(), "learning rate of the critic", "learning_rate", "lr")
    lr_decay: bool = setting(
        AUTO, Boolean(), "anneal the learning rates linearly to 0 over the run", "anneal_lr"
    )
    noise_decay: float = setting(AUTO, Float(), "p in noise * (1 - progress)^p, with --lr-decay")
    penalty_decay: float = setting(AUTO, Float(), "like --noise-decay, for the action penalty")
    bootstrap_timeouts: bool = setting(
        AUTO, Boolean(), "bootstrap at a time limit; auto is false if the time is observed"
    )
    weight_decay: float = setting(AUTO, Float(), "decoupled weight decay, as in AdamW")
    tau: float = setting(AUTO, Float(1e-9, 1), "Polyak coefficient of the target networks")
    action_penalty: float = setting(
        AUTO, Float(), "L2 penalty on the actor's preactivation, relative to the norm of dQ/da"
    )
    random_steps: int = setting(AUTO, Integer(), "initial timesteps with random actions")
    noise_memory: float = setting(AUTO, Float(0, 1), "temporal correlation of exploration noise")

    eval_every: int = setting(AUTO, Integer(1), "timesteps between evaluations", "eval_freq")
    eval_episodes: int = setting(
        AUTO, Integer(1, MAX_EVAL_EPISODES), "maximum episodes per evaluation", "n_eval_episodes"
    )
    final_episodes: int = setting(
        AUTO, Integer(1, MAX_EVAL_EPISODES), "maximum episodes in the final evaluation"
    )

    def __post_init__(self) -> None:
        for name, value in self.settings().items():
            object.__setattr__(self, name, validate_value(name, value))
        if self.env == AUTO and not self.init:  # Otherwise resolve_init_env supplies the run's.
            object.__setattr__(self, "env", "tennis")

    def settings(self) -> Settings:
        return {name: getattr(self, name) for name in SETTINGS}

    @property
    def has_explicit_length(self) -> bool:
        """Whether `steps` or `episodes` ends the run, rather than `max_steps`."""
        return bool(self.steps or self.episodes)

    @property
    def step_limit(self) -> float:
        return (self.steps or math.inf) if self.has_explicit_length else self.max_steps

    @property
    def capacity(self) -> int:
        """The number of replay buffer rows to allocate, at most what the run can fill."""
        return int(min(self.replay_size, self.step_limit + self.courts))

    def _repr_html_(self) -> str:
        rows = self.settings().items()
        return format_html_table([(k, value, SETTINGS[k].metadata["help"]) for k, value in rows])


SETTINGS = {spec.name: spec for spec in fields(Config)}


def get_keywords(name: str) -> Settings:
    """Return which of "auto" and "none" a setting accepts, with the values that they stand for."""
    keywords = {"auto": AUTO} if SETTINGS[name].default == AUTO else {}
    if type(None) in get_args(SETTINGS[name].type):
        keywords["none"] = None
    return keywords


def parse_value(name: str, text: str) -> Any:
    keywords, keyword = get_keywords(name), text.strip().lower()
    return keywords[keyword] if keyword in keywords else SETTINGS[name].metadata["type"].parse(text)


def validate_value(name: str, value: Any) -> Any:
    """Return `value` in the setting's type, or raise a MaddpgError that names the flag."""
    if isinstance(value, str | None) and value in get_keywords(name).values():
        return value
    flag, value_type = to_flag_name(name), SETTINGS[name].metadata["type"]
    if len(repr(value)) > MAX_VALUE_LENGTH:
        raise MaddpgError(f"{flag} must be at most {MAX_VALUE_LENGTH:,} characters long")
    try:
        return value_type.validate(value)
    except (ValueError, TypeError, SyntaxError):
        message = f"{flag} must be {value_type.expected}, not {reprlib.repr(value)}"
        raise MaddpgError(message) from None
