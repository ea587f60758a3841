"""Running normalization of the networks' inputs and of the critic's targets."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .environment import AgentSpec, make_slices
from .jit import compiled
from .layers import Dense
from .state import StateDict, load_array

# A feature that was nearly constant for a long time has a tiny standard deviation, which would
# amplify its first real change. So the standard deviation is at least STD_FLOOR_FRACTION of the
# feature's largest distance from its mean, and that floor is at most MAX_STD_FLOOR.
STD_FLOOR_FRACTION = 1 / 6
MAX_STD_FLOOR = 0.1
MIN_SCALE = 1e-12
EMA_RATE = 0.01  # Of the exponential moving averages over batches.
CONSTANT_REWARD_RATIO = 10  # Rewards count as nearly constant above this |mean| / std.

COUNT, MEAN, SQUARED_DEVIATIONS, LOW, HIGH = range(5)  # The columns of `statistics`.


class ObservationNormalizer:
    """Standardizes each feature of a joint observation by its running mean and variance.

    Agents that share parameters also share statistics. Action masks are left unchanged.
    """

    def __init__(self, agents: Sequence[AgentSpec], groups: Sequence[Sequence[int]]) -> None:
        self.obs_slices = make_slices(agent.obs_size for agent in agents)
        first_agent = {agent_index: group[0] for group in groups for agent_index in group}
        # For each agent: its first column, its feature count, and its group's first statistics row.
        self.layout = np.array(
            [
                (
                    self.obs_slices[i].start,
                    agent.action_mask_slice.start,
                    self.obs_slices[first_agent[i]].start,
                )
                for i, agent in enumerate(agents)
            ],
            np.uint32,
        )
        obs_size = self.obs_slices[-1].stop
        self.statistics = np.zeros((obs_size, 5))
        self.mean = np.zeros(obs_size, np.float32)
        self.inverse_std = np.ones(obs_size, np.float32)

    def update(self, obs: np.ndarray, active: np.ndarray) -> None:
        """Add joint observations (E, O) to the statistics, where `active` (E, N) is true."""
        accumulate_statistics(obs, active, self.layout, self.statistics)

    def refit(self) -> None:
        """Recompute `mean` and `inverse_std` from the statistics."""
        compute_normalization(self.layout, self.statistics, self.mean, self.inverse_std)

    def normalize(self, obs: np.ndarray) -> np.ndarray:
        normalized = np.empty(obs.shape, obs.dtype)
        standardize(obs, self.mean, self.inverse_std, normalized)
        return normalized

    def state_dict(self) -> StateDict:
        return {"statistics": self.statistics, "centre": self.mean, "gain": self.inverse_std}

    def load_state_dict(self, state: StateDict) -> None:
        load_array(self.statistics, state, "statistics")
        load_array(self.mean, state, "centre")
        load_array(self.inverse_std, state, "gain")


class ValueNormalizer:
    """PopArt (van Hasselt et al., 2016): the critic's output q means `mean + scale * q` in rewards.

    When `mean` and `scale` change, the critics' output layers are rescaled so that their
    denormalized outputs stay the same.
    """

    def __init__(self) -> None:
        self.mean = 0.0
        self.scale = MIN_SCALE  # An untrained critic therefore predicts almost exactly `mean`.
        self.variance = 0.0
        self.batch_count = 0

    def normalize(self, value: np.ndarray) -> np.ndarray:
        return (value - self.mean) / self.scale

    def denormalize(self, q: Any) -> Any:
        return self.mean + self.scale * q

    def initialize_mean(self, reward: np.ndarray, discount: np.ndarray) -> None:
        """If the first batch's rewards are nearly constant, start from their discounted return.

        Otherwise the drift of the values from 0 to that return would dominate the variance.
        """
        discounted_return = reward / (1 - discount)  # Of this reward at every future step.
        if not len(discounted_return):
            return
        if abs(discounted_return.mean()) > CONSTANT_REWARD_RATIO * discounted_return.std():
            self.mean = float(discounted_return.mean())

    def update(self, y: np.ndarray, weight: np.ndarray, output_layers: Sequence[Dense]) -> None:
        """Update the statistics from TD targets y (B, 1) with row weights (B, 1)."""
        shift, variance = compute_moments(y, weight, self.mean)
        if math.isnan(shift):  # Every row has weight 0.
            return
        self.batch_count += 1
        rate = max(EMA_RATE, 1 / self.batch_count)
        self.variance = (1 - rate) * (self.variance + rate * shift**2) + rate * variance
        mean = self.mean + rate * shift
        scale = max(math.sqrt(self.variance), MIN_SCALE)
        for layer in output_layers:
            layer.w.value *= self.scale / scale
            layer.b.value[0] = (self.denormalize(layer.b.value.item()) - mean) / scale
        self.mean = mean
        self.scale = scale

    def state_dict(self) -> StateDict:
        return {
            "mean": self.mean,
            "scale": self.scale,
            "variance": self.variance,
            "batches": self.batch_count,
        }

    def load_state_dict(self, state: StateDict) -> None:
        self.mean = float(state["mean"])
        self.scale = float(state["scale"])
        self.variance = float(state["variance"])
        self.batch_count = int(state["batches"])


@compiled
def compute_moments(y: np.ndarray, weight: np.ndarray, origin: float) -> tuple[float, float]:
    """Return the weighted mean of y - origin, and the weighted variance of y (B, 1)."""
    total_weight = np.float64(0)
    total = np.float64(0)
    sum_of_squares = np.float64(0)
    for i in range(len(y)):
        deviation = np.float64(y[i, 0]) - origin
        total_weight += weight[i, 0]
        total += weight[i, 0] * deviation
        sum_of_squares += weight[i, 0] * deviation**2
    shift = total / total_weight
    return float(shift), float(max(sum_of_squares / total_weight - shift**2, 0.0))


@compiled
def accumulate_statistics(
    obs: np.ndarray, active: np.ndarray, layout: np.ndarray, statistics: np.ndarray
) -> None:
    """Merge the moments of a batch into `statistics` (Chan et al., 1979).

    Deviations are taken from the running mean, which is accurate for large values with a small
    variance.
    """
    for agent in range(len(layout)):
        for feature in range(layout[agent, 1]):
            column = layout[agent, 0] + feature
            row = layout[agent, 2] + feature
            count = statistics[row, COUNT]
            low = statistics[row, LOW] if count else math.inf
            high = statistics[row, HIGH] if count else -math.inf
            total = 0.0
            sum_of_squares = 0.0
            for env in range(len(obs)):
                if active[env, agent]:
                    x = float(obs[env, column])
                    deviation = x - statistics[row, MEAN]
                    count += 1
                    total += deviation
                    sum_of_squares += deviation * deviation
                    low = x if x < low else low
                    high = x if x > high else high
            if count:
                statistics[row, COUNT] = count
                statistics[row, MEAN] += total / count
                statistics[row, SQUARED_DEVIATIONS] += sum_of_squares - total * total / count
                statistics[row, LOW] = low
                statistics[row, HIGH] = high


@compiled
def compute_normalization(
    layout: np.ndarray, statistics: np.ndarray, mean: np.ndarray, inverse_std: np.ndarray
) -> None:
    """Write each feature's mean and inverse standard deviation. A constant is only centered."""
    for agent in range(len(layout)):
        for feature in range(layout[agent, 1]):
            column = layout[agent, 0] + feature
            row = layout[agent, 2] + feature
            center = statistics[row, MEAN]
            mean[column] = center
            if statistics[row, HIGH] > statistics[row, LOW]:
                variance = statistics[row, SQUARED_DEVIATIONS] / statistics[row, COUNT]
                max_distance = max(statistics[row, HIGH] - center, center - statistics[row, LOW])
                std_floor = min(STD_FLOOR_FRACTION * max_distance, MAX_STD_FLOOR)
                std = math.sqrt(variance) if variance > std_floor * std_floor else std_floor
                inverse_std[column] = 1 / max(std, MIN_SCALE)


@compiled
def standardize(x: np.ndarray, mean: np.ndarray, inverse_std: np.ndarray, out: np.ndarray) -> None:
    """Set out to (x - mean) * inverse_std, in one pass."""
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            out[i, j] = (x[i, j] - mean[j]) * inverse_std[j]
