"""A Gymnasium or PettingZoo environment as a VectorEnv, divided among processes."""

from collections.abc import Iterable
from contextlib import suppress
from multiprocessing import parent_process
from pathlib import Path
from typing import Any

import numpy as np

from ...config import Config
from ...core.environment import Step, make_slices
from ...env_spec import parse_env_spec
from ...values import AUTO
from ..base import VectorEnv
from .factory import InstanceFactory
from .workers import LocalWorker, ProcessWorker

DEFAULT_NUM_ENVS = 16
# workers="auto" needs this much stepping time to amortize the overhead of processes:
MIN_STEP_SECONDS_PER_PROCESS = 0.0006  # In each vector step, for the messages.
MIN_RUN_SECONDS = 3.0  # In the whole run, for the start-up.


class ParallelVectorEnv(VectorEnv):
    """Each worker holds a SyncVectorEnv with a consecutive range of the environments.

    An environment's internal state cannot be saved without pickle. Instead, every episode has its
    own seed, and load_state_dict() replays the unfinished episodes from their recorded actions.
    That record is kept in this process, so it survives the failure of a worker.
    """

    resume_warning = "Any state that the environment keeps between episodes is reinitialized."

    def __init__(self, config: Config, num_envs: int | None, show: bool, masks: bool) -> None:
        options = dict(config.env_args) | ({"render_mode": "rgb_array"} if show else {})
        self.factory = InstanceFactory(config.env, options, masks)
        self.source_bytes = self.factory.source_bytes
        self.num_envs = num_envs or DEFAULT_NUM_ENVS
        _, source, name = parse_env_spec(config.env)
        self.display_name = f"in {name or Path(source).name}"
        self.is_auto = config.workers == AUTO
        self.workers: list[LocalWorker | ProcessWorker] = []
        try:
            self.start_workers(config)
        except BaseException:
            self.close()
            raise

    def start_workers(self, config: Config) -> None:
        """Only the first worker is waited for, so the others' start-up overlaps the caller's."""
        for _ in range(0 if self.is_auto else min(config.workers, self.num_envs)):
            self.workers.append(ProcessWorker(self.factory))
        self.workers = self.workers or [LocalWorker(self.factory)]
        instance_count = 2 if len(self.workers) < self.num_envs else 1
        self.description = self.call_first_worker("inspect", instance_count)
        spaces = self.description.spaces
        self.agents = [each.agent for each in spaces.values()]
        self.fps = self.description.fps
        self.is_reproducible = self.description.is_reproducible
        if self.is_reproducible:  # Otherwise, instances may repeat the same episodes.
            self.num_eval_envs = min(2, self.num_envs)
        if self.is_auto:
            count = choose_process_count(self.description.step_seconds, self.num_envs, config.steps)
            with suppress(Exception):  # For example, `env` cannot be pickled.
                self.workers.extend(ProcessWorker(self.factory) for _ in range(count - 1))
        env_indices = range(self.num_envs)
        self.env_slices = make_slices(map(len, np.array_split(env_indices, len(self.workers))))
        self.starting_workers = self.workers[1:]
        for worker, rows in zip(self.starting_workers, self.env_slices[1:], strict=True):
            if self.is_auto:
                worker.send("verify_and_configure", env_indices[rows], self.description)
            else:
                worker.send("configure", env_indices[rows], spaces)
        self.call_first_worker("configure", env_indices[self.env_slices[0]], spaces)

    def finish_startup(self) -> None:
        """With workers="auto", an environment that fails in a worker stays in this process."""
        try:
            while self.starting_workers:
                self.starting_workers.pop().receive()
        except Exception:
            if not self.is_auto:
                raise
            close_workers(self.workers[1:])
            del self.workers[1:]
            self.starting_workers = []
            self.env_slices = [slice(None)]
            self.call_first_worker("configure", range(self.num_envs), self.description.spaces)

    def call_first_worker(self, method: str, *args: Any) -> Any:
        self.workers[0].send(method, *args)
        return self.workers[0].receive()

    def call_workers(self, method: str, *shared_args: Any, by_env: Iterable[Any] = ()) -> list[Any]:
        """Call all workers concurrently, each with its own rows of the arguments in `by_env`."""
        self.finish_startup()
        for worker, rows in zip(self.workers, self.env_slices, strict=True):
            worker.send(method, *shared_args, *[values[rows] for values in by_env])
        return [worker.receive() for worker in self.workers]

    def reset(self, seed: int) -> np.ndarray:
        self.seed = seed
        self.episode_indices = np.zeros(self.num_envs, int)
        self.episode_lengths = np.zeros(self.num_envs, int)
        self.action_history: list[np.ndarray] = []  # (E, A) of each step of the oldest episode.
        return np.concatenate(self.call_workers("reset", seed))

    def step(self, actions: np.ndarray) -> Step:
        step = concatenate_steps(self.call_workers("step", by_env=[actions]))
        # Record the step last: if an environment raised, state_dict() describes the previous one.
        self.action_history.append(actions.copy())
        self.episode_lengths += 1
        if np.count_nonzero(step.done):
            self.episode_indices += step.done
            self.episode_lengths[step.done] = 0
            del self.action_history[: len(self.action_history) - self.episode_lengths.max()]
        return step

    def render_frames(self) -> list[Any]:
        return self.call_first_worker("render_frames")

    def state_dict(self) -> dict[str, Any]:
        actions = [
            joint_actions[env_index]
            for env_index, length in enumerate(self.episode_lengths)
            for joint_actions in self.action_history[len(self.action_history) - length :]
        ]
        return {
            "seed": self.seed,
            "episodes": self.episode_indices.copy(),
            "lengths": self.episode_lengths.copy(),
            "actions": np.array(actions, np.float32),
        }

    def load_state_dict(self, state: dict[str, Any]) -> np.ndarray:
        self.seed = int(state["seed"])
        self.episode_indices = np.array(state["episodes"])
        actions = state["actions"].reshape(-1, sum(agent.action_size for agent in self.agents))
        histories = [actions[rows] for rows in make_slices(state["lengths"])]
        results = self.call_workers("replay", self.seed, by_env=[self.episode_indices, histories])
        obs, self.episode_lengths = map(np.concatenate, zip(*results, strict=True))
        padded = np.zeros((max(state["lengths"]), self.num_envs, actions.shape[1]), np.float32)
        for env_index, history in enumerate(histories):
            padded[len(padded) - len(history) :, env_index] = history
        self.action_history = list(padded)
        return obs

    def close(self) -> None:
        close_workers(self.workers)


def concatenate_steps(steps: list[Step]) -> Step:
    if len(steps) == 1:
        return steps[0]
    if any(step.success is not None for step in steps):
        steps = [
            step._replace(success=np.full(len(step.done), np.nan)) if step.success is None else step
            for step in steps
        ]
    fields = zip(*steps, strict=True)
    return Step._make(None if parts[0] is None else np.concatenate(parts) for parts in fields)


def close_workers(workers: list[LocalWorker | ProcessWorker]) -> None:
    """Close them concurrently, and the local one last, since its environment may raise."""
    for worker in workers:
        worker.request_close()
    for worker in reversed(workers):
        worker.close()


def choose_process_count(step_seconds: float, num_envs: int, run_steps: int | None) -> int:
    """Return how many processes, this one included, step environments with workers="auto"."""
    count = min(num_envs, int(num_envs * step_seconds / MIN_STEP_SECONDS_PER_PROCESS))
    is_short_run = run_steps and run_steps * step_seconds < MIN_RUN_SECONDS
    if count < 2 or is_short_run or parent_process():  # A parent's pool already uses the cores.
        return 1
    import loky

    return min(count, loky.cpu_count())  # This respects CPU affinity and a container's quota.
