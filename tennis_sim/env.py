"""A batch of independent courts."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from . import physics

AGENTS = "right", "left"  # In row order.
ActorLayers = Sequence[tuple[np.ndarray, np.ndarray]]  # Weights (inputs, outputs) and bias.


class Courts:
    """One court per 32-bit seed. In every array, row 0 is the right racket and row 1 the left."""

    def __init__(self, seeds: Sequence[int] | np.ndarray) -> None:
        self.state = np.zeros(len(seeds), physics.COURT)
        self._contacts = np.zeros(physics.MAX_CONTACTS, physics.CONTACT)
        self._started = False
        words = self.state["generator"]
        words[:, 0] = [int(seed) % 2**32 for seed in seeds]
        for i in range(1, 4):
            words[:, i] = (words[:, i - 1] * 1812433253 + 1) % 2**32

    def reset(self, which: ArrayLike = True) -> np.ndarray:
        """Start an episode on every court, or where the mask `which` is true. Return observe()."""
        physics.reset_courts(self.state, np.full(len(self.state), which, bool), self._contacts)
        self._started = self._started or bool(self.state["started"].all())
        return self.observe()

    def observe(self) -> np.ndarray:
        """Return the observations (courts, 2, 24) that the build would send now."""
        return self.state["frames"].copy()

    def step(self, actions: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Apply actions (courts, 2, 2).

        Return observations (courts, 2, 24), and rewards, terminated and truncated (courts, 2).
        """
        actions = np.ascontiguousarray(actions, np.float32)
        shape = len(self.state), 2
        if actions.shape != (*shape, 2):
            raise ValueError(f"actions must have shape {(*shape, 2)}, not {actions.shape}")
        if not self._started:
            raise ValueError("reset every court before the first step")
        obs = np.empty((*shape, physics.OBS_SIZE), np.float32)
        result = obs, np.empty(shape), np.empty(shape, bool), np.empty(shape, bool)
        if physics.step_courts(self.state, actions, self._contacts, *result) < 0:
            raise ValueError("an action is NaN")
        return result


def pack_actor(layers: ActorLayers) -> tuple[np.ndarray, np.ndarray]:
    """Return the `parameters` and `sizes` arguments of physics.compute_action()."""
    arrays = [array for layer in layers for array in layer]
    sizes = [physics.OBS_SIZE, *(len(bias) for _, bias in layers)]
    if [weights.shape for weights, _ in layers] != list(pairwise(sizes)) or sizes[-1] != 2:
        raise ValueError(f"an actor must map {physics.OBS_SIZE} observations to 2 actions")
    return np.concatenate(arrays, axis=None, dtype=np.float32), np.array(sizes)


def generate_episodes(
    right: ActorLayers, left: ActorLayers, seed: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the first observation (2, 24) and the rewards (length, 2) of consecutive episodes.

    Each episode is one compiled call, so Python handles signals between episodes.
    """
    court = Courts([seed])
    actors = pack_actor(right), pack_actor(left)
    sizes = np.concatenate([actor_sizes for _, actor_sizes in actors])
    activations = np.empty((len(sizes), sizes.max()), np.float32)
    buffers = activations, np.empty((1, 2, 2), np.float32), np.empty((1, 2), bool)
    while True:
        obs = court.reset()
        rewards = np.empty((physics.MAX_EPISODE_STEPS, 1, 2))
        length = physics.run_episode(
            court.state, court._contacts, actors, *buffers, obs.copy(), rewards
        )
        if length < 0:
            raise ValueError("an action is NaN")
        yield obs[0], rewards[:length, 0]
