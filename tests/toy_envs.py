"""Small environments. With `--env pettingzoo:toy_envs.py`, `kind` names the class."""

import os
import random
import signal
import time

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

# The first seed of training environment 2 in a run with seed 0. Only that instance has faults.
FAULTY_SEED = np.random.SeedSequence([0, 2, 0]).generate_state(1)[0] >> 1
UNIT = Box(-1, 1, (1,))
SPACES = {
    "unit": UNIT,
    "uneven": Box(np.float32([-4, 15, 0]), np.float32([4, 60, 1])),
    "matrix": Box(-1, 1, (2, 3)),
    "dict": spaces.Dict({"where": Box(-1, 1, (2,)), "what": Discrete(3)}),
    "discrete": Discrete(3, start=1),
    "boxes": spaces.Dict({"turn": UNIT, "arm": spaces.Tuple([Box(0, 5, (2,)), UNIT])}),
    "unbounded": Box(-np.inf, np.inf, (2,)),
}


class ToyEnv(ParallelEnv):
    """Agents observe the step number. The best action is 0.3, or 3 if it is discrete."""

    def __init__(
        self,
        names=("a", "b"),
        length=3,
        action_key="unit",
        reward_scale=1.0,
        shuffle=False,
        reuse=False,
        offset=0,
        fault=None,
        fault_step=0,
        render_mode=None,
    ):
        self.possible_agents = list(names)
        self.length = length
        self.action_key = action_key  # The last agent's action space, as a key of SPACES.
        self.reward_scale = reward_scale
        self.shuffle = shuffle  # Whether to return dicts in random order.
        self.reuse = reuse  # Whether to return the same observation array every time.
        self.offset = offset
        self.fault = fault
        self.fault_step = fault_step
        self.steps_until_fault = -1
        self.buffer = np.zeros(1, np.float32)

    def observation_space(self, agent):
        return Box(-np.inf, np.inf, (1,))

    def action_space(self, agent):
        return SPACES[self.action_key if agent == self.possible_agents[-1] else "unit"]

    def map_agents(self, value):
        agents = random.sample(self.agents, len(self.agents)) if self.shuffle else self.agents
        return {agent: value(agent) for agent in agents}

    def get_observation(self, agent):
        self.buffer[0] = self.step_count + (self.offset and self.offset + self.rng.normal())
        return self.buffer if self.reuse else self.buffer.copy()

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents.copy()
        self.step_count = 0
        self.rng = np.random.default_rng(seed)
        if seed == FAULTY_SEED:
            self.steps_until_fault = self.fault_step
        if self.shuffle:
            random.shuffle(self.agents)
        return self.map_agents(self.get_observation), self.map_agents(lambda _: {})

    def compute_reward(self, action):
        action = action["turn"] if isinstance(action, dict) else action
        return self.reward_scale * (
            float(action == 3) if np.ndim(action) == 0 else -((action.flat[0] - 0.3) ** 2)
        )

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(self.action_space(a).contains(action) for a, action in actions.items())
        self.step_count += 1
        self.steps_until_fault -= 1
        self.received = actions
        obs = self.map_agents(self.get_observation)
        rewards = self.map_agents(lambda a: self.compute_reward(actions[a]))
        fault = self.fault if self.steps_until_fault == 0 else None
        if fault == "raise":
            raise FileNotFoundError("a bug in the environment")
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            print("hanging", flush=True)
            time.sleep(30)
        if fault == "reward":
            rewards["b"] = np.nan
        if fault == "observation":
            obs["b"] = np.float32([np.nan])
        terminated = self.map_agents(self.is_terminated)
        truncated = self.map_agents(lambda _: self.step_count == self.length)
        self.agents = [a for a in self.agents if not (terminated[a] or truncated[a])]
        return obs, rewards, terminated, truncated, {}

    def is_terminated(self, agent):
        return False

    def render(self):
        return np.full((20, 30, 3), 60 * self.step_count, np.uint8)


class OneStepEnv(ToyEnv):
    def is_terminated(self, agent):
        return True


class EarlyExitEnv(ToyEnv):
    def is_terminated(self, agent):
        return agent == "b" and self.step_count == 2


class ObservationSpaceEnv(ToyEnv):
    def __init__(self, observation_key, **options):
        super().__init__(**options)
        self.space = SPACES[observation_key]

    def observation_space(self, agent):
        return self.space

    def get_observation(self, agent):
        return self.space.sample()


class GlobalRngEnv(gymnasium.Env):
    """Ignores its seed, and uses the global generators in reset() and step()."""

    observation_space = action_space = UNIT

    def reset(self, seed=None, options=None):
        self.remaining_steps = random.randint(3, 7)
        return np.random.uniform(-1, 1, 1), {}  # noqa: NPY002

    def step(self, action):
        self.remaining_steps -= 1
        reward = np.random.normal(action[0])  # noqa: NPY002
        info = {"is_success": reward > 0}
        return [random.random()], reward, not self.remaining_steps, False, info


def parallel_env(kind="ToyEnv", **options):
    return globals()[kind](**options)
