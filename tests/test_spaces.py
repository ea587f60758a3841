"""Flattening, actions and action masks, checked against Gymnasium's own functions."""

import json
import pickle
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from conftest import SHARED, needs_shared
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Text, Tuple
from numpy.testing import assert_array_equal
from random_spaces import make_action_space, make_observation_space, sample_action_mask

from maddpg_np import Config, MaddpgError, train
from maddpg_np.envs.spaces import AgentSpaces

UNIT_BOX = Box(0, 1, (1,))
FAST_SETTINGS = {
    "steps": 3000, "hidden": (32, 32), "update_every": 4, "warmup_steps": 200, "random_steps": 200,
    "batch_size": 64, "actor_lr": 3e-3, "critic_lr": 3e-3, "eval_episodes": 20,
    "final_episodes": 200,
}  # fmt: skip


def describe(observation_space=UNIT_BOX, action_space=UNIT_BOX, masked=False):
    return AgentSpaces.from_gymnasium("ant", observation_space, action_space, masked, False)


def flatten(agent_spaces, obs, info=None):
    out = np.full(agent_spaces.agent.obs_size, np.nan, np.float32)
    agent_spaces.write_observation(obs, info, out)
    return out


def flatten_mask(action_space, mask):
    return flatten(describe(UNIT_BOX, action_space, True), [0], {"action_mask": mask})[1:].tolist()


def test_flat_observation_matches_gymnasium_also_after_serialization():
    rng = np.random.default_rng(0)
    for seed in range(100):
        space = make_observation_space(rng)
        space.seed(seed)
        obs = space.sample()
        original = describe(space)
        copies = AgentSpaces.from_agent(original.agent), pickle.loads(pickle.dumps(original))
        for agent_spaces in (original, *copies):
            assert_array_equal(flatten(agent_spaces, obs), np.float32(spaces.flatten(space, obs)))


def test_action_is_a_member_of_the_space_and_obeys_the_mask():
    rng = np.random.default_rng(0)
    for _ in range(100):
        space = make_action_space(rng, is_discrete=True)
        mask, is_allowed = sample_action_mask(space, rng)
        allowed = np.array(flatten_mask(space, mask))
        scores = allowed * rng.uniform(1, 2, (5, len(allowed)))
        for action in describe(action_space=space).convert_actions(scores):
            assert action in space
            assert is_allowed(action)


def test_continuous_action_matches_gymnasium_unflatten():
    space = Dict([("z", Box(-1, 1, (2, 3))), ("a", Tuple([Box(-1, 1, (1,), np.float64)]))])
    rows = np.linspace(-1, 1, 14).reshape(2, 7)
    for action, row in zip(describe(action_space=space).convert_actions(rows), rows, strict=True):
        np.testing.assert_allclose(spaces.flatten(space, action), row, atol=1e-7)
        assert (action["z"].dtype, action["a"][0].dtype) == (np.float32, np.float64)


@pytest.mark.parametrize(
    ("space", "branches", "start"),
    [
        (MultiBinary([1, 3]), (2, 2, 2), (0, 0, 0)),
        (Box(np.array([-1, 5]), np.array([1, 8]), dtype=np.int64), (3, 4), (-1, 5)),
        (Box(0, 255, (1,), np.uint8), (256,), (0,)),
        (Tuple([Discrete(6), Discrete(2, start=3)]), (6, 2), (0, 3)),
        (Dict([("b", MultiDiscrete([4, 3])), ("a", MultiBinary(1))]), (4, 3, 2), (0, 0, 0)),
    ],
)
def test_integer_actions_become_discrete_branches(space, branches, start):
    agent = describe(action_space=space).agent
    assert (agent.discrete_branches, agent.start) == (branches, start)


@needs_shared
@pytest.mark.parametrize(("name", "min_score"), [("BinarySwitches", 2.7), ("IntegerOrder", -4)])
def test_integer_actions_are_learned(tmp_path, name, min_score):
    """The best constant actions score 1.5 and -8.5."""
    env = f"gymnasium:{SHARED / 'gym_cases.py'}:{name}"
    result = train(Config(env=env, **FAST_SETTINGS), tmp_path, quiet=True)
    assert result.summary["policy_score"] >= min_score


class TupleActionEnv(gymnasium.Env):
    """One step with a reward of 1 for each part of the action that matches the observation."""

    observation_space = action_space = Tuple([Discrete(2), Discrete(3, start=1)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.integers(2), self.np_random.integers(1, 4)
        return self.goal, {}

    def step(self, action):
        assert isinstance(action, tuple)
        return self.goal, float(np.equal(action, self.goal).sum()), True, False, {}


def test_tuple_of_discrete_actions_is_learned(tmp_path):
    result = train(Config(env=TupleActionEnv, **FAST_SETTINGS), tmp_path, quiet=True)
    assert result.summary["policy_score"] == 2


def test_two_dimensional_multi_discrete_mask_has_the_layout_of_sample():
    space = MultiDiscrete([[2, 2], [2, 2]])
    first, second = np.eye(2, dtype=np.int8)
    mask = (first, second), (first, first)
    [action] = describe(action_space=space).convert_actions(np.array([flatten_mask(space, mask)]))
    assert action.tolist() == space.sample(mask).tolist() == [[0, 1], [0, 0]]


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (MultiBinary(3), [0, 1, 2], [1, 0, 0, 1, 1, 1]),
        (MultiBinary(2), [1, 0, 1, 1], [1, 0, 1, 1]),
        (MultiDiscrete([2, 3]), [1, 0, 0, 0, 1], [1, 0, 0, 0, 1]),
        (Tuple([Discrete(2), Discrete(3)]), (None, [0, 1, 0]), [1, 1, 0, 1, 0]),
        (Tuple([Discrete(2), Discrete(3)]), np.int8([1, 0, 0, 0, 1]), [1, 0, 0, 0, 1]),
        (Dict(a=Discrete(2), b=MultiBinary(1)), {"b": [1], "a": [True, False]}, [1, 0, 0, 1]),
        (Discrete(2), None, [1, 1]),
    ],
)
def test_action_mask_is_flattened(space, mask, expected):
    assert flatten_mask(space, mask) == expected


@pytest.mark.parametrize(
    ("mask", "message"),
    [([1, 1], "has 2 entries, not 3"), ("abc", "neither flat"), ({"a": 1}, "neither flat")],
)
def test_malformed_action_mask_is_rejected(mask, message):
    with pytest.raises(MaddpgError, match=f"ant has the space Discrete.*{message}"):
        flatten_mask(Discrete(3), mask)


def test_mask_in_observation_moves_to_the_end_and_overrides_the_info():
    space = Dict(action_mask=MultiBinary(2), position=UNIT_BOX)
    obs, info = {"action_mask": [0, 1], "position": [0.5]}, {"action_mask": [1, 0]}
    assert flatten(describe(space, Discrete(2), masked=True), obs, info).tolist() == [0.5, 0, 1]
    assert flatten(describe(space, Discrete(2), masked=False), obs, info).tolist() == [0, 1, 0.5]


def test_check_action_mask_needs_an_allowed_action_in_every_branch():
    agent_spaces = describe(action_space=MultiDiscrete([2, 3]), masked=True)
    agent_spaces.check_action_mask(np.float32([0, 0, 1, 1, 0, 0]))
    with pytest.raises(MaddpgError, match="allows no action"):
        agent_spaces.check_action_mask(np.float32([1, 1, 1, 0, 0, 0]))


@pytest.mark.parametrize(
    ("space", "obs"),
    [
        (Box(0, 1, (2,)), [1]),
        (Box(0, 9, (1,), np.int64), [0.5]),
        (Box(0, 9, (1,), np.uint8), [256]),
        (Discrete(2, start=1), 0),
        (MultiDiscrete([2, 2]), [2, 0]),
        (MultiDiscrete([2, 2]), [0, -1]),
        (MultiBinary(1), [2]),
        (Tuple([UNIT_BOX]), ([0], [0])),
        (Dict(a=UNIT_BOX), {"b": [0]}),
        (Text(2), "abc"),
        (OneOf([UNIT_BOX]), (1, [0])),
    ],
)
def test_observation_outside_its_space_is_rejected(space, obs):
    with pytest.raises(MaddpgError, match=f"ant has the space {type(space).__name__}.*not in it"):
        flatten(describe(space), obs)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (gymnasium.wrappers.ClipAction(gymnasium.make("Pendulum-v1")).action_space, "ClipAction"),
        (Dict(gas=Box(0, np.inf, (1,))), r"action\['gas'\] needs finite bounds"),
        (Box(0, 1000, (1,), np.int64), "1001 integer values.*Box of floats and round"),
        (Box(-np.inf, np.inf, (1,), np.int64), "integer values.*Box of floats and round"),
        (Tuple([UNIT_BOX, Discrete(2)]), "mixes discrete and continuous"),
        (Tuple([Text(3)]), r"action\[0\] must be a non-empty Box"),
        (Dict(), "action must be a non-empty Box"),
    ],
)
def test_unsupported_action_space_is_rejected(space, message):
    with pytest.raises(MaddpgError, match=f"ant has the space .*{message}"):
        describe(action_space=space)


@pytest.mark.parametrize("space", [Dict(a=spaces.Sequence(UNIT_BOX)), Box(0, 1, (0,))])
def test_observation_space_without_a_fixed_size_is_rejected(space):
    with pytest.raises(MaddpgError, match=r"ant has the space .*must flatten"):
        describe(space)


def test_custom_space_uses_its_registered_flatten():
    class ComplexSpace(spaces.Space):
        pass

    spaces.flatdim.register(ComplexSpace, lambda _: 2)
    spaces.flatten.register(ComplexSpace, lambda _, z: np.array([z.real, z.imag]))
    agent_spaces = describe(ComplexSpace())
    assert flatten(agent_spaces, 1 + 2j).tolist() == [1, 2]
    assert flatten(AgentSpaces.from_agent(agent_spaces.agent), [1, 2]).tolist() == [1, 2]


def test_description_of_a_large_box_is_small():
    high = np.arange(1, 30_001, dtype=np.float32).reshape(100, 100, 3)
    assert len(describe(Box(-high, high)).agent.spaces) < 300


@pytest.mark.parametrize(
    "observation",
    [
        {"type": "Box", "shape": [10**12]},
        {"type": "Box", "shape": [-1, -1]},
        {"type": "Box", "shape": ["a", 10**12]},
        {"type": "Box", "shape": [1], "dtype": "O"},
        {"type": "MultiDiscrete", "shape": [2], "nvec": [10**12, 1 - 10**12]},
        {"type": "Box", "shape": [1], "unknown": 1},
        {"type": "Dict", "keys": ["a", "b"], "spaces": [{"type": "Box"}]},
        [],
    ],
    ids=str,
)
def test_inconsistent_description_is_rejected(observation):
    agent = describe().agent
    description = json.dumps(json.loads(agent.spaces) | {"observation": observation})
    with pytest.raises((ValueError, TypeError)):
        AgentSpaces.from_agent(replace(agent, spaces=description))
