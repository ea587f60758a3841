"""The instances that one process holds, stepped in sequence like Gymnasium's SyncVectorEnv."""

import math
import os
import time
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ...core.environment import Step, make_slices
from ...errors import MaddpgError
from ..base import MAX_EPISODE_STEPS, VectorEnv
from ..seeding import seed_global_rngs
from ..spaces import AgentSpaces
from .factory import NO_RENDERING, ONE_PER_PROCESS, InstanceFactory, check_wrappers
from .instances import Instance

STEP_SEED_STRIDE = 0x9E3779B9  # Odd, so the global seeds of an episode's steps all differ.
PROBE_STEPS = 2
MAX_PROBES = 16  # An unseeded environment is mistaken for shared state at most once in 2**15.


class Description(NamedTuple):
    """The result of SyncVectorEnv.inspect()."""

    spaces: dict[Any, AgentSpaces]
    fps: float
    trajectory: bytes  # The first probe() of a new instance.
    step_seconds: float
    is_reproducible: bool  # Whether the second or the last probe() repeated `trajectory`.


class SyncVectorEnv(VectorEnv):
    """An episode depends only on the seed, the environment's index, the episode's index and the
    actions, even if it uses the global generators. So any process can run any environment."""

    def __init__(self, factory: InstanceFactory) -> None:
        self.factory = factory
        self.instances: list[Instance] = []
        self.step_seconds = math.inf  # The fastest step of any probe.

    def configure(self, env_indices: range, spaces: dict[Any, AgentSpaces]) -> None:
        """Open or close instances, so that there is one for each of `env_indices`."""
        self.env_indices = env_indices
        self.num_envs = len(env_indices)
        self.spaces = spaces
        self.agents = [each.agent for each in spaces.values()]
        self.obs_slices = make_slices(agent.obs_size for agent in self.agents)
        self.action_slices = make_slices(agent.action_size for agent in self.agents)
        self.close(keep_count=self.num_envs)
        for env_index in env_indices[len(self.instances) :]:
            self.add_instance(env_index)
        for instance in self.instances:
            instance.set_spaces(spaces)

    def add_instance(self, env_index: int) -> Instance:
        seed_global_rngs(env_index)  # A constructor draws the same values in every run.
        self.instances.append(self.factory.open_instance())
        return self.instances[-1]

    def close(self, keep_count: int = 0) -> None:
        while len(self.instances) > keep_count:
            self.factory.close_instance(self.instances.pop())

    def reset(self, seed: int, episode_indices: Any = 0) -> np.ndarray:
        self.seed = seed
        self.episode_indices = np.broadcast_to(episode_indices, self.num_envs).tolist()
        obs = self.allocate_step(self.num_envs).obs
        for index in range(self.num_envs):
            self.start_episode(index, obs[index])
        return obs

    def start_episode(self, index: int, obs: np.ndarray) -> None:
        entropy = [self.seed, self.env_indices[index], self.episode_indices[index]]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        self.reset_instance(self.instances[index], seed, obs)

    def reset_instance(self, instance: Instance, seed: int, obs: np.ndarray) -> None:
        instance.episode_seed = seed
        instance.episode_length = 0
        if self.factory.may_use_global_rngs:
            seed_global_rngs(seed)
        instance.reset(seed >> 1, obs)

    def step_instance(self, instance: Instance, actions: Any, out: Step, row: int) -> bool:
        length = instance.episode_length = instance.episode_length + 1
        if self.factory.may_use_global_rngs:
            seed_global_rngs((instance.episode_seed + length * STEP_SEED_STRIDE) % 2**32)
        return instance.step(actions, length >= MAX_EPISODE_STEPS, out, row)

    def convert_actions(self, actions: np.ndarray) -> dict[Any, Any]:
        """Split joint actions (rows, A) by agent, as members of each agent's action space."""
        pairs = zip(self.spaces.items(), self.action_slices, strict=True)
        return {name: each.convert_actions(actions[:, columns]) for (name, each), columns in pairs}

    def step(self, actions: np.ndarray) -> Step:
        step = self.allocate_step(self.num_envs)
        env_actions = self.convert_actions(actions)
        success = [math.nan] * self.num_envs
        for index, instance in enumerate(self.instances):
            if self.step_instance(instance, env_actions, step, index):
                step.done[index] = True
                success[index] = instance.get_success()
                self.episode_indices[index] += 1
                self.start_episode(index, step.obs[index])
        return step if all(map(math.isnan, success)) else step._replace(success=np.array(success))

    def get_action_mask(self, obs: np.ndarray) -> np.ndarray:
        """Return, for a joint observation (O,), whether each entry of the action is allowed."""
        allowed = np.ones(self.action_slices[-1].stop, bool)
        for agent, obs_slice, action_slice in zip(
            self.agents, self.obs_slices, self.action_slices, strict=True
        ):
            mask = obs[obs_slice][agent.action_mask_slice]
            if mask.any():  # An unmasked or inactive agent has none.
                allowed[action_slice] = mask
        return allowed

    def replay(
        self, seed: int, episode_indices: np.ndarray, histories: list[np.ndarray]
    ) -> tuple[np.ndarray, list[int]]:
        """Replay each unfinished episode from its actions. Return the observations and the episode
        lengths. An episode that cannot be replayed, since it ignores its seed, starts again."""
        obs = self.reset(seed, episode_indices)
        for index, instance in enumerate(self.instances):
            for action in histories[index]:
                step = self.allocate_step(1)
                is_forbidden = action[~self.get_action_mask(obs[index])].any()
                env_actions = self.convert_actions(action[None])
                if is_forbidden or self.step_instance(instance, env_actions, step, 0):
                    self.start_episode(index, obs[index])
                    break
                obs[index] = step.obs[0]
        return obs, [instance.episode_length for instance in self.instances]

    def render_frames(self) -> list[Any]:
        from PIL import Image

        env = self.instances[0].env
        frame: Any = None
        try:
            with suppress(NotImplementedError):
                frame = env.render()
        except Exception as error:
            is_mujoco = hasattr(getattr(env, "unwrapped", env), "mujoco_renderer")
            if "MUJOCO_GL" in os.environ or not (is_mujoco or "mujoco" in type(error).__module__):
                raise
            remedy = "without a display, set the environment variable MUJOCO_GL=egl (or osmesa)"
            raise MaddpgError(f"MuJoCo cannot render ({error!s:.120}); {remedy}") from error
        if np.ndim(frame) < 2:
            raise MaddpgError(f"{NO_RENDERING}: render() returns no image in rgb_array mode")
        return [Image.fromarray(np.array(frame, np.uint8)).convert("RGB")]

    def inspect(self, instance_count: int) -> Description:
        """Describe the environment by probing 1 instance, or 2 if a process will hold several."""
        instance = self.add_instance(0)
        check_wrappers(instance.env)
        spaces = instance.inspect_spaces()
        fps = getattr(instance.env, "metadata", {}).get("render_fps") or self.fps
        self.configure(range(instance_count), spaces)
        if any(other.env is instance.env for other in self.instances[1:]):
            raise MaddpgError("--env must create a new instance of the environment on every call")
        trajectory = self.probe(instance_count=1)
        is_reproducible = self.probe(instance_count) == trajectory
        if not is_reproducible:
            if instance_count > 1:
                self.check_instances_independent(trajectory)
            # BipedalWalker's physics differs in a few episodes, but its scenario follows the seed.
            is_reproducible = self.probe(instance_count=1) == trajectory
            self.close()  # The instances may keep state between episodes, so start with new ones.
        return Description(spaces, fps, trajectory, self.step_seconds, is_reproducible)

    def check_instances_independent(self, trajectory: bytes) -> None:
        """Raise if instance 0 repeats `trajectory` whenever it runs alone, and only then."""
        for probe_index in range(2, MAX_PROBES):
            # This order has no period, so state that cycles with the episodes cannot mimic it.
            is_alone = probe_index.bit_count() % 2 == 0
            if (self.probe(instance_count=1 if is_alone else 2) == trajectory) != is_alone:
                return
        raise MaddpgError(
            "instances of the environment share state, such as one global simulator: stepping one "
            f"changes another. Keep the state in the instance, or {ONE_PER_PROCESS}"
        )

    def probe(self, instance_count: int) -> bytes:
        """Run the first instances in lockstep for PROBE_STEPS. Return instance 0's trajectory."""
        instances = self.instances[:instance_count]
        step = self.allocate_step(instance_count)
        for index, instance in enumerate(instances):
            self.reset_instance(instance, 2 * index, step.obs[index])
        trajectory = step.obs[0].tobytes()
        for _ in range(PROBE_STEPS):
            masks = np.array([self.get_action_mask(obs) for obs in step.obs])
            env_actions = self.convert_actions(masks * np.linspace(0.25, 0.75, masks.shape[1]))
            step = self.allocate_step(instance_count)
            for index, instance in enumerate(instances):
                start = time.perf_counter()
                step.done[index] = self.step_instance(instance, env_actions, step, index)
                self.step_seconds = min(self.step_seconds, time.perf_counter() - start)
                if step.done[index]:
                    self.reset_instance(instance, 2 * index, step.obs[index])
            trajectory += step.next_obs[0].tobytes() + step.reward[0].tobytes()
        return trajectory

    def verify_and_configure(self, env_indices: range, description: Description) -> None:
        """configure(), after checking that this process reproduces the described trajectory."""
        if self.inspect(instance_count=1).trajectory != description.trajectory:
            raise MaddpgError("the environment behaves differently in a worker process")
        self.close()
        self.configure(env_indices, description.spaces)
