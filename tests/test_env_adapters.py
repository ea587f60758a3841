"""The PettingZoo adapter and the loader, on environments as users write them."""

import sys
import tempfile
import warnings

import mpe2
import numpy as np
import pettingzoo
import pytest
from conftest import ROOT, SHARED, TINY_SETTINGS, needs_shared
from gymnasium import spaces
from toy_envs import EarlyExitEnv, ToyEnv

from maddpg_np import Config, MaddpgError, evaluate, load_policy, resume, train, watch
from maddpg_np.envs import open_env
from maddpg_np.storage.files import read_arrays
from maddpg_np.storage.tables import read_csv

CASES = f"pettingzoo:{SHARED / 'tasks.py'}"


def train_tiny(output_directory, env, **settings):
    config = Config(**TINY_SETTINGS | {"courts": 4} | settings, env=env)
    return train(config, output_directory, quiet=True)


@needs_shared
@pytest.mark.parametrize(
    ("case", "steps", "min_score", "max_score"),
    [
        ("Resting", 30_000, -0.35, 0),
        ("Opposite", 30_000, -0.3, 0),
        ("TwoChoices", 30_000, 19, 20),
        ("Coin", 30_000, 8, 11),
        ("MaskInInfo", 6000, 10, 10),
        ("MaskInObservation", 6000, 10, 10),
    ],
)
def test_case_is_learned(tmp_path, case, steps, min_score, max_score):
    result = train(Config(env=CASES, env_args={"case": case}, steps=steps), tmp_path, quiet=True)
    assert min_score <= result.summary["policy_score"] <= max_score
    assert min_score <= evaluate(result)["score"] <= max_score
    assert result.episodes["score"].max() <= 20  # A forbidden action has a reward of 5.


@needs_shared
def test_competitive_env_saves_last_policy_and_reports_each_return(tmp_path, capsys):
    config = Config(env=CASES, env_args={"case": "Rivals"}, steps=15_000)
    summary = train(config, tmp_path).summary
    assert summary["policy_step"] == summary["steps"] and summary["policy_return_a"] > -1
    assert summary["policy_return_b"] == pytest.approx(-3 * summary["policy_return_a"])
    assert f"a {summary['policy_return_a']:.2f}, b " in capsys.readouterr().out
    assert {"return_a", "return_b"} <= set(read_csv(tmp_path / "diagnostics.csv")) & set(
        evaluate(tmp_path)
    )


@needs_shared
@pytest.mark.parametrize("case", ["ArrayReward", "SpacesAfterReset", "Pause"])
def test_unconventional_env_trains(tmp_path, case):
    episodes = train_tiny(tmp_path, CASES, env_args={"case": case}).episodes
    assert set(episodes["length"]) == {10}
    assert case != "Pause" or set(episodes["return_b"]) == {8}


class MaskedEnv(ToyEnv):
    """A forbidden action fails an assertion. The masks are in the infos and change every step."""

    def action_space(self, agent):
        return spaces.MultiDiscrete([3, 2], start=[1, 0])

    def get_infos(self):
        self.allowed = self.step_count % 3
        mask = np.int8(np.arange(3) == self.allowed), np.int8([1, 1])
        return {agent: {"action_mask": mask} for agent in self.possible_agents}

    def reset(self, seed=None, options=None):
        return super().reset(seed)[0], self.get_infos()

    def step(self, actions):
        assert all(action[0] == 1 + self.allowed for action in actions.values())
        return *super().step(actions)[:4], self.get_infos()


def test_masks_are_applied_in_training_resume_and_inference(tmp_path):
    train_tiny(tmp_path, MaskedEnv, env_args={"length": 7})
    policy, env = load_policy(resume(tmp_path, steps=2000)), MaskedEnv()
    obs, infos = env.reset(0)
    while env.agents:
        obs, *_, infos = env.step(policy(obs, infos))
    with pytest.raises(MaddpgError, match="action mask"):
        policy(obs)


def make_subclass(**methods):
    return type("Subclass", (ToyEnv,), methods)


def map_step_result(transform):
    return make_subclass(step=lambda env, actions: transform(*ToyEnv.step(env, actions)))


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (
            make_subclass(compute_reward=lambda *_: None),
            "the reward of a must be one number, not None",
        ),
        (make_subclass(compute_reward=lambda *_: [1, 2]), "the reward of a must be one number"),
        (
            make_subclass(get_observation=lambda *_: [1, 2]),
            r"a has the space Box.*observation \[1, 2\]",
        ),
        (
            make_subclass(observation_space=lambda *_: spaces.Discrete(2)),
            "a has the space Discrete",
        ),
        (
            make_subclass(
                observation_space=lambda *_: spaces.Box(0, 9, (1,), int),
                get_observation=lambda *_: [0.5],
            ),
            r"a has the space Box.*int.*\[0\.5\]",
        ),
        (
            make_subclass(reset=lambda env, seed: ToyEnv.reset(env, seed)[0]),
            "parallel API.*its reset",
        ),
        (make_subclass(reset=lambda env: ToyEnv.reset(env)), "parallel API.*takes no seed"),
        (map_step_result(lambda o, r, _, t, i: (o, r, t, i)), "parallel API.*5 values"),
        (
            map_step_result(lambda o, r, *_: (o, r, {"__all__": True}, {}, {})),
            "parallel API.*__all__",
        ),
    ],
)
def test_api_violation_is_named(tmp_path, env, cause):
    with pytest.raises(MaddpgError, match=cause):
        train_tiny(tmp_path, env)


def test_large_reward_offset_does_not_prevent_learning(tmp_path):
    env = make_subclass(compute_reward=lambda env, action: 100 + ToyEnv.compute_reward(env, action))
    result = train(Config(env=env, steps=10_000), tmp_path)
    assert result.summary["policy_score"] > 300 - 0.15  # An action of 0 loses 0.27.


def test_evaluation_steps_are_bounded_for_long_episodes(tmp_path):
    env_steps = []
    env = map_step_result(lambda *result: env_steps.append(1) or result)
    small = {"hidden": (8, 8), "update_every": 100, "workers": 0}
    train(Config(env=env, env_args={"length": 1000}, steps=30_000, **small), tmp_path)
    assert 30_000 < len(env_steps) < 60_000


def test_numpy_warnings_in_env_are_not_suppressed(tmp_path):
    env = make_subclass(compute_reward=lambda *_: min(np.float64(1) / 0, 1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train_tiny(tmp_path, env)
    assert any("divide by zero" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    "env", [lambda: ToyEnv(), make_subclass(render=pettingzoo.ParallelEnv.render)]
)
def test_watch_rejects_env_without_rendering(tmp_path, env):
    with pytest.raises(MaddpgError, match="the environment does not render"):
        watch(train_tiny(tmp_path, env), tmp_path / "play.gif")


def test_resume_warns_about_state_between_episodes(tmp_path, capsys):
    resume(train_tiny(tmp_path, ToyEnv), steps=1700)
    assert "is reinitialized" in capsys.readouterr().out


@pytest.fixture
def isolated_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    for name in list(sys.modules):
        if name.partition(".")[0] in ("helper", "mine", "package", "sub"):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("spec", "file", "imports"),
    [
        ("mine.py", "mine.py", "from helper import ToyEnv"),
        ("sub/mine", "sub/mine.py", "from helper import ToyEnv"),
        ("package/mine.py", "package/mine.py", "from .helper import ToyEnv"),
        ("package/mine.py:Mine", "package/mine.py", "from package.helper import ToyEnv"),
        ("sub.mine", "sub/mine.py", "from sub.helper import ToyEnv"),
    ],
)
def test_loader_resolves_relative_spec(
    tmp_path, monkeypatch, isolated_imports, spec, file, imports
):
    path = tmp_path / file
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"{imports}\nclass Mine(ToyEnv): pass\n")
    path.with_name("helper.py").write_text((ROOT / "tests" / "toy_envs.py").read_text())
    if path.parent.name == "package":
        path.with_name("__init__.py").touch()
    monkeypatch.chdir(tmp_path)
    config = Config(env=f"pettingzoo:{spec}")
    monkeypatch.chdir(ROOT)
    with open_env(config, 1) as env:
        assert path.read_bytes() in env.source_bytes


def write_env_file(path, length):
    """Write an environment file that registers Mine-v0 and logs each of its executions."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        "import gymnasium\n"
        "from gymnasium.envs.classic_control import PendulumEnv\n"
        "print('executed')\n"
        f"gymnasium.register('Mine-v0', PendulumEnv, max_episode_steps={length})\n"
    )


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_env_file_is_executed_once_per_version(tmp_path, capsys):
    def get_episode_lengths(path):
        config = Config(**TINY_SETTINGS | {"steps": 300}, env=f"gymnasium:{path}:Mine-v0", courts=2)
        return set(train(config, tempfile.mkdtemp(dir=tmp_path), quiet=True).episodes["length"])

    first, second = tmp_path / "first" / "env.py", tmp_path / "second" / "env.py"
    write_env_file(first, length=3)
    write_env_file(second, length=4)
    assert [get_episode_lengths(path) for path in (first, second, first)] == [{3}, {4}, {3}]
    assert capsys.readouterr().out.count("executed") == 2
    write_env_file(first, length=5)
    assert get_episode_lengths(first) == {5}


def test_success_is_the_mean_over_agents_at_episode_end():
    class SuccessEnv(EarlyExitEnv):
        def step(self, actions):
            infos = {agent: {"is_success": agent == "b"} for agent in actions}
            return *super().step(actions)[:4], infos

    for env_class, expected in [(SuccessEnv, [0.5]), (EarlyExitEnv, None)]:
        with open_env(Config(env=env_class), 1) as env:
            env.reset(0)
            steps = [env.step(np.zeros((1, 2), np.float32)) for _ in range(3)]
        assert [step.success for step in steps] == [None, None, expected]


@pytest.mark.skipif(not hasattr(mpe2, "register_mpe2_envs"), reason="this mpe2 has no ids")
def test_registry_id_trains_with_one_learner_per_agent_type(tmp_path):
    summary = train_tiny(tmp_path, "pettingzoo:mpe/simple_tag-v4", steps=400).summary
    assert "policy_return_adversary_2" in summary
    learners = {
        name.split(".")[3] for name in read_arrays(tmp_path / "learners.npz") if "critic" in name
    }
    assert learners == {"0", "1"}


def test_finite_check_accepts_values_whose_square_overflows():
    with open_env(Config(env=ToyEnv), 1) as env:
        env.check_finite("observation", np.float32([[3e38, -3e38]]))
        for value in (np.nan, -np.inf, 1e39):  # The last is infinite as a float32.
            with pytest.raises(MaddpgError, match="the reward of b is NaN or infinite"):
                env.check_finite("reward", np.array([[3e38, value]]))
