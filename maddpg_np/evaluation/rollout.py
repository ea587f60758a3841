"""Running a fixed policy for whole episodes."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from itertools import cycle

import numpy as np

from ..core.environment import Step
from ..envs.base import Episode, VectorEnv
from ..storage.tables import Table
from .episodes import TableLog, get_success
from .metrics import RETURN_PREFIX
from .policy import Policy, read_layers

ActionFunction = Callable[[np.ndarray], np.ndarray]  # Maps joint observations to joint actions.
StepCallback = Callable[[np.ndarray, Step], object]  # Receives the observations and their step.


def generate_episodes(
    act: ActionFunction, env: VectorEnv, seed: int, on_step: StepCallback | None = None
) -> Iterator[Episode]:
    """Yield an episode from each environment in turn, without end.

    Yielding episodes in the order in which they finish would favor short ones.
    """
    obs = env.reset(seed)
    initial_obs = list(obs)
    rewards: list[list[np.ndarray]] = [[] for _ in obs]
    queues: list[deque[Episode]] = [deque() for _ in obs]
    for queue in cycle(queues):
        while not queue:
            step = env.step(act(obs))
            if on_step:
                on_step(obs, step)
            obs = step.obs
            for index, is_done in enumerate(step.done.tolist()):
                if step.unscored is not None and step.unscored[index]:
                    initial_obs[index] = obs[index]
                elif any(step.active[index]):
                    rewards[index].append(step.reward[index])
                if is_done:
                    success = get_success(step, index)
                    episode_rewards = np.reshape(rewards[index], (-1, len(env.agents)))
                    queues[index].append(Episode(initial_obs[index], episode_rewards, success))
                    initial_obs[index] = obs[index]
                    rewards[index] = []
        yield queue.popleft()


def collect_episodes(
    episodes: Iterator[Episode],
    env: VectorEnv,
    max_episodes: int,
    step_budget: float = math.inf,
    min_episodes: int = 1,
    on_episode: Callable[[Episode], object] | None = None,
) -> Table:
    """Return a table with a row for each of the first `max_episodes` episodes.

    After `min_episodes`, stop if one more episode per environment would exceed `step_budget`.
    """
    return_columns = [RETURN_PREFIX + agent.name for agent in env.agents]
    log = TableLog(["episode", "steps", *env.scoring.names, "length", *return_columns, "success"])
    steps = 0
    for count, episode in enumerate(episodes, 1):
        length = len(episode.rewards)
        steps += length
        returns = episode.rewards.sum(axis=0).tolist()
        scores = env.scoring.compute_scores(returns, episode.rewards.max(axis=1).sum())
        log.append([count, steps, *scores, length, *returns, episode.success])
        if on_episode:
            on_episode(episode)
        can_stop = count >= min_episodes and count % env.num_envs == 0
        projected_steps = steps * (count + env.num_envs) / count
        if count == max_episodes or (can_stop and projected_steps > step_budget):
            break
    table = log.get_table()
    success = table.pop("success")
    return table if np.isnan(success).all() else table | {"success": np.nan_to_num(success)}


def evaluate_policy(
    policy: Policy,
    env: VectorEnv,
    max_episodes: int,
    seed: int,
    step_budget: float = math.inf,
    on_episode: Callable[[Episode], object] | None = None,
) -> Table:
    """Return the episode table of `policy`, from the compiled rollout if `env` has one."""
    actors = [
        [(layer.w.value, layer.b.value) for layer in read_layers(policy.arrays, index)]
        for index in range(len(policy.actors))
    ]
    episodes = env.make_compiled_rollout(actors, seed) or generate_episodes(policy.act, env, seed)
    return collect_episodes(episodes, env, max_episodes, step_budget, on_episode=on_episode)
