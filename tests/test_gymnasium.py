"""Training in Gymnasium environments."""

import random
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from conftest import SHARED, TINY_SETTINGS, assert_runs_equal, needs_shared, read_checkpoint_array
from gymnasium import wrappers
from gymnasium.envs.classic_control import PendulumEnv
from numpy.testing import assert_array_equal
from PIL import Image
from toy_envs import UNIT, GlobalRngEnv

from maddpg_np import Config, MaddpgError, evaluate, load_policy, resume, train, watch
from maddpg_np.envs import open_env

ENV_FILE = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv
class Pole(CartPoleEnv): pass
env = Pole
gymnasium.register("Pole-v0", Pole, max_episode_steps=5)
"""


def test_cartpole_is_learned_and_policy_runs_in_raw_env(tmp_path):
    result = train(Config(env="gymnasium:CartPole-v1", steps=20_000), tmp_path)
    assert result.summary["policy_score"] > 150  # A random policy scores 22.
    policy = load_policy(result, seed=0)
    env = gymnasium.make("CartPole-v1")
    obs, _ = env.reset(seed=0)
    for _ in range(60):
        obs, _, terminated, _, _ = env.step(policy(obs))
        assert not terminated


def test_env_args_apply_to_resume_evaluate_and_watch(tmp_path):
    env_args = {"max_episode_steps": 30, "g": 5}
    config = Config(**TINY_SETTINGS, env="gymnasium:Pendulum-v1", env_args=env_args, courts=4)
    stopped = train(config, tmp_path / "stopped", callback=lambda _: True)
    assert_runs_equal(resume(stopped).folder, train(config, tmp_path / "whole").folder)
    assert evaluate(stopped, 2)["length"] == 30
    assert Image.open(watch(stopped, tmp_path / "a.gif", 0.2)).size == (500, 500)


def test_factory_function_trains(tmp_path):
    config = Config(**TINY_SETTINGS, env=lambda: wrappers.TimeLimit(PendulumEnv(), 7))
    assert set(train(config, tmp_path).episodes["length"]) == {7}


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize("spec", ["pole.py", "pole.py:Pole", "pole:Pole-v0"])
def test_loader_resolves_relative_spec(tmp_path, monkeypatch, spec):
    (tmp_path / "pole.py").write_text(ENV_FILE)
    monkeypatch.chdir(tmp_path)
    train(Config(**TINY_SETTINGS | {"steps": 300}, env=f"gymnasium:{spec}"), "run")
    monkeypatch.chdir(tmp_path.parent)
    assert (evaluate(tmp_path / "run", 2)["length"] == 5) == ("v0" in spec)


def test_global_rngs_are_seeded_and_restored(tmp_path):
    def train_weights(eval_every):
        random.seed(eval_every)
        config = Config(**TINY_SETTINGS | {"eval_every": eval_every}, env=GlobalRngEnv, courts=4)
        run_directory = train(config, tmp_path / str(eval_every)).folder
        assert random.random() == random.Random(eval_every).random()
        return read_checkpoint_array(run_directory, "actor.weights")

    assert_array_equal(train_weights(108), train_weights(10_000))


def test_global_rngs_differ_between_steps_and_envs():
    with open_env(Config(env=GlobalRngEnv), 4) as env:
        env.reset(0)
        steps = [env.step(np.zeros((4, 1), np.float32)) for _ in range(20)]
    assert len(np.unique([step.reward for step in steps])) == 80
    assert len(np.unique([step.next_obs for step in steps])) == 80


class CounterEnv(gymnasium.Env):
    """Observes the sum of its actions. An episode has `get_start()` as its first observation."""

    observation_space = action_space = UNIT

    def __init__(self, get_start=lambda env: env.np_random.uniform(), simulator=None):
        self.get_start = get_start
        self.simulator = simulator or SimpleNamespace()
        self.episode_count = 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_count += 1
        self.simulator.position = self.get_start(self)
        return [self.simulator.position], {}

    def step(self, action):
        self.simulator.position += action[0]
        is_success = bool(action[0] > 0)
        return [self.simulator.position], 0, abs(action[0]) == 1, False, {"is_success": is_success}


def test_success_is_reported_only_where_episode_ends():
    with open_env(Config(env=CounterEnv), 3) as env:
        env.reset(0)
        assert_array_equal(env.step(np.float32([[1], [0.5], [-1]])).success, [1, np.nan, 0])


@pytest.mark.parametrize("get_start", [lambda env: env.np_random.uniform(), lambda _: 0.0])
def test_shared_state_is_rejected(get_start):
    simulator = SimpleNamespace()
    config = Config(env=lambda: CounterEnv(get_start, simulator))
    with pytest.raises(MaddpgError, match=r"share state.*--workers"), open_env(config):
        pass


@pytest.mark.parametrize("period", [2, 3, 4, 5, 365, None])
def test_env_that_ignores_its_seed_is_not_reported_as_shared(period):
    rng = np.random.default_rng(0)

    def get_start(env):
        return env.episode_count % period if period else rng.integers(2)

    for _ in range(1 if period else 50):
        with open_env(Config(env=lambda: CounterEnv(get_start)), 2) as env:
            assert env.reset(0).shape == (2, 1)


def test_probes_do_not_advance_env_that_keeps_state_between_episodes():
    config = Config(env=lambda: CounterEnv(lambda env: env.episode_count))
    for num_envs in (1, 3):
        with open_env(config, num_envs) as env:
            assert_array_equal(env.reset(0), [[1]] * num_envs)


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize(
    ("get_start", "expected"),
    [(lambda env: env.episode_count == 3, True), (lambda env: env.episode_count, False)],
    ids=["the second probe differs", "scenarios in order"],
)
def test_env_is_reproducible_if_last_probe_repeats_first(num_envs, get_start, expected):
    with open_env(Config(env=lambda: CounterEnv(get_start)), num_envs) as env:
        assert env.is_reproducible == expected


def test_no_spare_instance_is_created_and_all_are_closed():
    events = []

    class LoggingEnv(CounterEnv):
        def __init__(self):
            super().__init__()
            events.append("open")

        def step(self, action):
            events.append("step")
            return super().step(action)

        def close(self):
            events.append("close")

    with open_env(Config(env=LoggingEnv)):
        pass
    assert [events.count(event) for event in ("open", "step", "close")] == [16, 6, 16]


@pytest.mark.parametrize("wrapper", [wrappers.NormalizeObservation, wrappers.NormalizeReward])
def test_running_statistics_wrapper_is_rejected_unless_frozen(wrapper):
    def make_env(update):
        env = wrapper(PendulumEnv())
        env.update_running_mean = update
        return wrappers.TimeLimit(env, 5)

    config = Config(env=make_env, env_args={"update": True})
    with pytest.raises(MaddpgError, match=f"remove the {wrapper.__name__} "), open_env(config):
        pass
    with open_env(Config(env=make_env, env_args={"update": False}), 1) as env:
        assert env.reset(0).shape == (1, 3)


@needs_shared
@pytest.mark.parametrize(
    ("name", "num_envs", "expected"),
    [
        ("make_normalized_thermostat", 4, "remove the NormalizeObservation"),
        ("make_clipped_reach", 4, "remove the ClipAction"),
        ("SharedSimulator", 4, "share state.*--workers equal to --courts"),
        ("SingleInstance", 4, "allows 1 open instance.*--workers equal to --courts"),
        ("SingleInstance", 1, "allows 1 open instance.*--workers equal to --courts"),
    ],
)
def test_error_names_cause_and_remedy(tmp_path, name, num_envs, expected):
    config = Config(env=f"gymnasium:{SHARED / 'gym_cases.py'}:{name}", courts=num_envs)
    with pytest.raises(MaddpgError, match=expected):
        train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_mujoco_render_failure_names_mujoco_gl(monkeypatch):
    class MockMujocoEnv(CounterEnv):
        mujoco_renderer = None

        def render(self):
            raise RuntimeError("No OpenGL backend could be imported.")

    monkeypatch.delenv("MUJOCO_GL", raising=False)
    with open_env(Config(env=MockMujocoEnv), 1) as env:
        with pytest.raises(MaddpgError, match=r"No OpenGL backend.*MUJOCO_GL=egl"):
            env.render_frames()
        monkeypatch.setenv("MUJOCO_GL", "egl")
        with pytest.raises(RuntimeError, match="No OpenGL backend"):
            env.render_frames()
