"""How defaults follow from the environment and the run's length, and what they then learn."""

import gymnasium
import numpy as np
import pytest
from conftest import SHARED, needs_shared

from maddpg_np import Config, MaddpgError, load_config, train
from maddpg_np.defaults import TENNIS_DEFAULTS, EnvProperties, resolve_config
from maddpg_np.envs import open_env
from maddpg_np.evaluation.baselines import measure_baselines

TIME_ENCODINGS = {
    "none": lambda t: [0],
    "counter": lambda t: [t],
    "countdown": lambda t: [1 - t / 20],
    "one-hot": lambda t: np.arange(21) == t,
    "phase": lambda t: [np.sin(np.pi * t / 10), np.cos(np.pi * t / 10)],
    "coarse": lambda t: [t // 4],
    "periodic": lambda t: [t % 5],
    "frame padding": lambda t: [t >= 1, t >= 2],
}


class TimedEnv(gymnasium.Env):
    """Observes a random number and an encoding of the time. Episodes may also end at random."""

    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, encoding="none", length=20, truncates=True, failure_rate=0, payout=0):
        self.encode = TIME_ENCODINGS[encoding]
        self.length = length
        self.payout = payout
        self.truncates = truncates
        self.failure_rate = failure_rate
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1 + len(self.encode(0)),))

    def get_observation(self):
        return np.float32([self.np_random.normal(), *self.encode(self.t)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.get_observation(), {}

    def step(self, action):
        self.t += 1
        is_last = self.t == self.length
        terminated = self.np_random.random() < self.failure_rate or (is_last and not self.truncates)
        reward = self.np_random.uniform(0, 2) + is_last * self.payout
        return self.get_observation(), reward, terminated, is_last and self.truncates, {}


def resolve_for_env(**settings):
    config = Config(**settings)
    with open_env(config, 1) as env:
        return resolve_config(config, measure_baselines(env, env.properties)[1])


def resolve_for_tennis(**settings):
    return resolve_config(Config(**settings), EnvProperties(TENNIS_DEFAULTS))


@pytest.mark.parametrize("failure_rate", [0, 0.05])
@pytest.mark.parametrize("encoding", TIME_ENCODINGS)
def test_time_limit_is_terminal_only_if_time_is_observed(encoding, failure_rate):
    env_args = {"encoding": encoding, "failure_rate": failure_rate}
    config = resolve_for_env(env=TimedEnv, env_args=env_args)
    is_observed = encoding not in ("none", "periodic", "frame padding")
    assert (config.bootstrap_timeouts, config.gamma) == (
        (False, 0.99) if is_observed else (True, 0.9)
    )


@pytest.mark.parametrize(
    ("env_args", "gamma", "n_step"),
    [
        ({"length": 50}, 0.98, 3),
        ({"length": 400}, 0.99, 3),
        ({"length": 400, "encoding": "counter"}, 0.99, 3),
        ({"length": 400, "encoding": "counter", "payout": -9}, 0.9975, 13),
        ({"length": 25, "truncates": False}, 0.99, 3),
        ({"length": 25, "truncates": False, "payout": 9}, 0.9967, 3),
        ({"length": 5000, "failure_rate": 0.2}, 0.99, 3),
    ],
)
def test_horizon_follows_time_limit_and_final_payout(env_args, gamma, n_step):
    config = resolve_for_env(env=TimedEnv, env_args=env_args)
    assert (config.gamma, config.n_step) == (gamma, n_step)


@pytest.mark.parametrize(
    ("env", "gamma"),
    [("tennis", 0.99), ("gymnasium:CartPole-v1", 0.99), ("pettingzoo:mpe2.simple_spread_v4", 0.9)],
)
def test_benchmark_environments_bootstrap_past_time_limit(env, gamma):
    config = resolve_for_env(env=env)
    assert (config.bootstrap_timeouts, config.gamma) == (True, gamma)


def test_general_setting_supersedes_tennis_override():
    assert resolve_for_tennis().updates_per_episode and resolve_for_tennis().actor_hidden
    assert resolve_for_tennis(update_every=4).updates_per_episode is None
    assert resolve_for_tennis(hidden=(9, 9)).actor_hidden is None
    assert resolve_for_tennis(preset="textbook").updates_per_episode is None
    assert resolve_for_tennis(preset="textbook", updates_per_episode=3).update_every is None
    with pytest.raises(MaddpgError, match="--update-every and --updates-per-episode conflict"):
        resolve_for_tennis(update_every=4, updates_per_episode=3)


@pytest.mark.parametrize("env", ["tennis", "gymnasium:CartPole-v1"])
def test_episode_limit_shortens_warmup(tmp_path, env):
    result = train(Config(env=env, episodes=50, final_episodes=2), tmp_path)
    assert result.summary["updates"] > 0 and load_config(result).warmup_steps < 300


@needs_shared
@pytest.mark.parametrize(
    ("name", "steps", "min_score"),
    [
        ("Liquidation", 30_000, 73),
        ("Savings", 20_000, 50),
        ("TerminalReward", 50_000, -0.1),
        ("Follow", 30_000, 19),
    ],
)
def test_finite_horizon_problem_is_solved(tmp_path, name, steps, min_score):
    config = Config(env=f"gymnasium:{SHARED / 'gym_cases.py'}:{name}", steps=steps)
    assert train(config, tmp_path).summary["policy_score"] >= min_score
