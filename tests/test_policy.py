"""`load_policy`, and the loaded policy in the user's own loop."""

import runpy
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from conftest import ROOT, SHARED, TINY_SETTINGS, make_trained_trainer, needs_shared
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.testing import assert_allclose, assert_array_equal
from pettingzoo import ParallelEnv
from random_spaces import make_action_space, make_observation_space, sample_action_mask

from maddpg_np import Config, MaddpgError, evaluate, load_policy, train
from maddpg_np.core.environment import AgentSpec
from maddpg_np.envs.spaces import AgentSpaces
from maddpg_np.evaluation.policy import Policy
from maddpg_np.storage.export import export_policy

TENNIS_RUN = ROOT / "tests" / "data" / "format1"
MASK_IN_OBSERVATION = Dict(action_mask=MultiBinary(2), left=Box(0, 1, (1,)), right=Box(0, 1, (1,)))


def make_policy(observation_space, action_space, masked=False, is_single_agent=True, **changes):
    """Return a policy for one agent whose outputs are the first values of its flat observation."""
    arguments = observation_space, action_space, masked, is_single_agent
    agent = AgentSpaces.from_gymnasium("agent", *arguments).agent
    arrays = {
        "agents": ["agent"],
        "spaces": [agent.spaces.encode()],
        "a0_w0": np.eye(agent.obs_size, agent.action_size),
        "a0_b0": np.zeros(agent.action_size),
        "a0_start": agent.start,
        "a0_choices": agent.discrete_branches,
        "a0_masked": masked,
    }
    return Policy({key: value for key, value in (arrays | changes).items() if value is not None})


class RandomSpacesEnv(gymnasium.Env):
    """Plays the same 4 steps for every seed. The reward is a random projection of the action."""

    def __init__(self, space_seed):
        rng = np.random.default_rng(space_seed)
        self.mask_source = [None, None, "info", "observation"][space_seed % 4]
        self.action_space = make_action_space(rng, is_discrete=space_seed % 4 > 0)
        self.observation_space = self.state_space = make_observation_space(rng)
        if self.mask_source == "observation":
            self.observation_space = Dict(action_mask=MultiBinary(1), state=self.state_space)
        self.state_space.seed(0)
        self.states = [self.state_space.sample() for _ in range(5)]
        self.weights = rng.normal(size=(4, spaces.flatdim(self.action_space)))
        if self.mask_source:
            self.masks = [sample_action_mask(self.action_space, rng) for _ in range(5)]

    def observe(self):
        state = self.states[self.step_count]
        mask = {"action_mask": self.masks[self.step_count][0]} if self.mask_source else {}
        return (mask | {"state": state}, {}) if self.mask_source == "observation" else (state, mask)

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.observe()

    def step(self, action):
        assert action in self.action_space
        assert not self.mask_source or self.masks[self.step_count][1](action)
        reward = self.weights[self.step_count] @ spaces.flatten(self.action_space, action)
        self.step_count += 1
        obs, info = self.observe()
        return obs, float(reward), self.step_count == 4, False, info


class RandomSpacesParallelEnv(ParallelEnv):
    """Two independent agents, each with its own RandomSpacesEnv."""

    possible_agents = ("agent", "target")

    def __init__(self, space_seed):
        seeds = enumerate(self.possible_agents, space_seed)
        self.envs = {name: RandomSpacesEnv(seed) for seed, name in seeds}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.transpose([env.reset() for env in self.envs.values()])

    def step(self, actions):
        results = self.transpose([env.step(actions[name]) for name, env in self.envs.items()])
        self.agents = [name for name in self.agents if not results[2][name]]
        return results

    def transpose(self, results):
        columns = zip(*results, strict=True)
        return tuple(dict(zip(self.envs, column, strict=True)) for column in columns)


@pytest.mark.parametrize(
    ("env_class", "space_seed"),
    [(RandomSpacesEnv, seed) for seed in range(24)]
    + [(RandomSpacesParallelEnv, seed) for seed in range(100, 108)],
)
def test_own_loop_gets_the_same_actions_as_evaluate(tmp_path, monkeypatch, env_class, space_seed):
    monkeypatch.setattr("maddpg_np.evaluation.baselines.BASELINE_STEP_BUDGET", 4)
    env_settings = {"env": env_class, "env_args": {"space_seed": space_seed}}
    trainer = make_trained_trainer(0, hidden=(8, 8), replay_size=512, **env_settings)
    arrays = export_policy(trainer.maddpg)
    rng = np.random.default_rng(space_seed)  # untrained actors would hardly depend on their input
    arrays |= {key: rng.normal(size=w.shape) / 2 for key, w in arrays.items() if "_w" in key}
    np.savez(tmp_path / "policy.npz", **arrays)

    policy, env = load_policy(tmp_path), env_class(space_seed)
    obs, info = env.reset()
    episode_return = 0
    for _ in range(4):
        obs, reward, _, _, info = env.step(policy(obs, info))
        episode_return += np.mean(list(reward.values())) if isinstance(reward, dict) else reward
    score = evaluate(tmp_path / "policy.npz", episodes=1, **env_settings)["score"]
    assert episode_return == pytest.approx(score, abs=1e-4)


def test_trained_policy_obeys_the_mask_in_the_info_of_taxi(tmp_path):
    [env_id] = [name for name in gymnasium.registry if name.startswith("Taxi-")]
    settings = TINY_SETTINGS | {"steps": 400, "courts": 1, "final_episodes": 1, "eval_episodes": 1}
    policy = load_policy(train(Config(env=f"gymnasium:{env_id}", **settings), tmp_path, quiet=True))
    env = gymnasium.make(env_id)
    for seed in range(30):
        obs, info = env.reset(seed=seed)
        assert info["action_mask"][policy(obs, info)]
    with pytest.raises(MaddpgError, match="needs its action mask: pass both"):
        policy(obs)


@needs_shared
def test_masked_choice_gets_no_forbidden_action():
    env_class = runpy.run_path(SHARED / "gym_cases.py")["MaskedChoice"]
    env_class.space = Dict(sorted(env_class.space.items()))  # Gymnasium flattens the mask first
    policy = Policy(export_policy(make_trained_trainer(0, env=env_class).maddpg))
    for seed in range(50):
        obs, infos = env_class().reset(seed)
        assert obs["a"]["action_mask"][policy(obs, infos)["a"]]
        with pytest.raises(MaddpgError, match="does not end with its action mask"):
            policy({"a": spaces.flatten(env_class.space, obs["a"])}, infos)


@pytest.mark.parametrize(
    ("observation_space", "obs", "expected"),
    [
        (Discrete(3, start=5), 7, 2),
        (Box(0, 9, (1, 3)), [[0, 9, 0]], 1),
        (Tuple([Box(0, 9, (3,))]), (np.array([0, 9, 0]),), 1),
        (Dict(agent=Box(0, 9, (3,))), {"agent": [0, 0, 9]}, 2),
        (Dict([("z", Discrete(2)), ("a", Discrete(1))]), {"a": 0, "z": 1}, 1),
    ],
)
def test_gymnasium_observation_is_not_taken_for_a_batch_or_agent_names(
    observation_space, obs, expected
):
    action = make_policy(observation_space, Discrete(3))(obs)
    assert (type(action), action) == (np.int64, expected)


@pytest.mark.parametrize(
    "action_space",
    [Box(-1, 1, (2, 3), np.float64), MultiDiscrete([3], np.int8), Dict(a=Box(-1, 1, (2,)))],
)
def test_action_is_a_member_of_the_action_space(action_space):
    action = make_policy(Box(0, 1, (6,)), action_space)(np.ones(6), {})
    assert action in action_space
    assert getattr(action, "dtype", None) == action_space.dtype


def test_gymnasium_policy_still_takes_flat_arrays_and_dicts_by_agent_name():
    policy = make_policy(Discrete(3), Discrete(3, start=1))
    assert policy([0, 1, 0]) == 2
    assert policy([[0, 1, 0]]).tolist() == [2]
    assert policy(np.eye(3)[:, None]).tolist() == [[1], [2], [3]]
    assert policy({"agent": [0, 0, 1]}) == policy({"agent": 2}) == {"agent": 3}


@pytest.mark.parametrize("changes", [{}, {"spaces": None}], ids=["spaces", "no spaces"])
def test_flat_observation_takes_its_mask_from_any_documented_source(changes):
    policy = make_policy(MASK_IN_OBSERVATION, Discrete(2), True, False, **changes)
    assert policy([[1, 0, 0, 1], [1, 0, 1, 1]]).tolist() == [1, 0]
    assert policy({"agent": [1, 0, 0, 1]}) == {"agent": 1}
    assert policy({"agent": [1, 0]}, {"agent": {"action_mask": [0, 1]}}) == {"agent": 1}
    assert policy({"agent": {"observation": [1, 0], "action_mask": [0, 1]}}) == {"agent": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([{"agent": {"left": [1], "right": [0]}}, {"agent": {}}], "needs its action mask"),
        ([{"agent": [1, 0]}, {"action_mask": [0, 1]}], "infos must be one too"),
        ([[[1, 0, 0, 0]]], "allows no action"),
        ([[[0, 1, 0.5, 0.2]]], "does not end with its action mask"),
        ([[[np.nan, 0, 0, 1]]], "NaN or infinity"),
        ([[1, 0]], r"shape \(\.\.\., 4\), not \(2,\)"),
        ([{"agent": {"left": [1], "up": [0]}}], r"space Dict\('left': Box.*is not in it"),
        ([{"bee": [1, 0, 0, 1]}], r"has agents \['agent'\], not \['bee'\]"),
    ],
)
def test_unusable_input_is_rejected(arguments, message):
    with pytest.raises(MaddpgError, match=message):
        make_policy(MASK_IN_OBSERVATION, Discrete(2), True, False)(*arguments)


def test_info_without_a_mask_allows_every_action_as_in_training():
    assert make_policy(Box(0, 1, (2,)), Discrete(2), masked=True)([0, 1], {}) == 1


def test_agent_without_an_allowed_action_is_omitted():
    policy = make_policy(MASK_IN_OBSERVATION, Discrete(2), True, False)
    assert policy({"agent": {"left": [1], "right": [0], "action_mask": [0, 0]}}) == {}


def test_file_without_spaces_advises_a_flattening_that_keeps_the_mask_apart():
    policy = make_policy(MASK_IN_OBSERVATION, Discrete(2), True, False, spaces=None)
    with pytest.raises(MaddpgError, match=r"without its 'action_mask' entry.*mask in the info"):
        policy({"agent": {"left": [1], "right": [0], "action_mask": [0, 1]}})


def test_stochastic_policy_samples_from_the_softmax_and_follows_its_seed():
    arrays = {"a0_w0": [[0, 0]], "a0_b0": np.log([1, 3]), "a0_start": 0, "a0_draws": True}
    first, second, other = (Policy(arrays, seed)(np.zeros((4000, 1))) for seed in (0, 0, 1))
    assert first.mean() == pytest.approx(0.75, abs=0.03)
    assert_array_equal(first, second)
    assert (first != other).any()


def test_policy_file_is_dense_layers_with_relu_and_a_final_tanh(tmp_path):
    first = {"a0_w0": [[1, -1]], "a0_b0": [0, 0], "a0_w1": [[0.5], [2]], "a0_b1": [0.1]}
    np.savez(tmp_path / "one.npz", **first)
    np.savez(tmp_path / "two.npz", **first, a1_w0=[[1.0]], a1_b0=[0], a1_low=[0], a1_high=[10])
    one_actor, two_actors = load_policy(tmp_path / "one.npz"), load_policy(tmp_path / "two.npz")
    assert_allclose(one_actor([[1], [-1]]), np.tanh([[0.6], [2.1]]), rtol=1e-6)
    assert_allclose(two_actors([[1], [0]]), [[np.tanh(0.6)], [5]], rtol=1e-6)
    with pytest.raises(MaddpgError, match=r"shape \(\.\.\., 1\), not \(3,\)"):
        one_actor([1, 2, 3])
    with pytest.raises(MaddpgError, match="a row for each of its 2 agents"):
        two_actors([[1], [2, 3]])


def test_check_fits_compares_bounds_by_value():
    policy = Policy({"a0_w0": np.eye(2), "a0_b0": [0, 0], "a0_low": [0], "a0_high": [3]})
    agent = AgentSpec("ant", 2, 2, low=(0, 0), high=(3, 3), is_symmetric=True)
    policy.check_fits([agent, agent])
    for changes in ({"high": (3, 4)}, {"obs_size": 3}, {"action_size": 1, "low": (), "high": ()}):
        with pytest.raises(MaddpgError, match="but ant in --env has"):
            policy.check_fits([replace(agent, **changes)])


def test_evaluate_takes_a_loaded_policy_even_if_its_file_changed(tmp_path):
    path = shutil.copy(TENNIS_RUN / "policy.npz", tmp_path)
    policy, expected = load_policy(path), evaluate(path, episodes=3)
    np.savez(path, a0_w0=np.zeros((24, 2)), a0_b0=[1, 1])
    assert evaluate(policy, episodes=3) == expected != evaluate(path, episodes=3)


def test_loading_and_calling_a_policy_needs_no_gymnasium(tmp_path):
    np.savez(tmp_path / "policy.npz", **make_policy(Discrete(3), Discrete(3)).arrays)
    code = f"""
import sys
sys.modules["gymnasium"] = None
from maddpg_np import load_policy
assert load_policy({str(TENNIS_RUN)!r})([[0.0] * 24] * 2).shape == (2, 2)
assert load_policy({str(tmp_path)!r})(2) == 2
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    "changes",
    [
        {"spaces": [b"{"]},
        {"spaces": [b"[" * 100_000]},
        {"spaces": [b"{}"]},
        {"spaces": [1.5]},
        {"a0_w0": np.eye(4, 3)},
        {"a0_w0": np.full((3, 3), np.nan)},
        {"a0_choices": [2, 2]},
    ],
)
def test_damaged_file_is_rejected(tmp_path, changes):
    np.savez(tmp_path / "policy.npz", **make_policy(Discrete(3), Discrete(3)).arrays | changes)
    with pytest.raises(MaddpgError, match=r"policy\.npz"):
        load_policy(tmp_path)


def test_small_file_that_declares_a_huge_array_is_rejected(tmp_path):
    path = shutil.copy(TENNIS_RUN / "policy.npz", tmp_path)
    with zipfile.ZipFile(path, "a") as archive, archive.open("names.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**11, 0)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(MaddpgError, match=r"shape \(100000000000, 0\)"):
        load_policy(path)
