"""Adam (Kingma and Ba, 2015) with decoupled weight decay, over one flat weight array."""

import math

import numpy as np

from .jit import compiled
from .state import StateDict, load_array

BETA1 = 0.9
BETA2 = 0.999
EPSILON = 1e-8
DENORMAL_THRESHOLD = 1e-30  # Smaller moments are set to 0, because denormal arithmetic is slow.


class Adam:
    def __init__(self, weights: np.ndarray, grads: np.ndarray, weight_decay: float = 0) -> None:
        self.weights = weights
        self.grads = grads
        self.weight_decay = weight_decay
        self.step_count = 0
        self.first_moment = np.zeros_like(weights)
        self.second_moment = np.zeros_like(weights)

    def step(self, learning_rate: float) -> None:
        """Update `weights` from `grads`. Raise FloatingPointError if the result is not finite."""
        self.step_count += 1
        # Both moments start at 0, so the early estimates need a bias correction.
        step_size = learning_rate / (1 - BETA1**self.step_count)
        correction = 1 / (1 - BETA2**self.step_count)
        decay_factor = 1.0 - learning_rate * self.weight_decay
        arrays = self.weights, self.grads, self.first_moment, self.second_moment
        if not apply_adam_update(*arrays, step_size, correction, decay_factor):
            raise FloatingPointError

    def state_dict(self) -> StateDict:
        return {"steps": self.step_count, "mean": self.first_moment, "square": self.second_moment}

    def load_state_dict(self, state: StateDict) -> None:
        self.step_count = int(state["steps"])
        load_array(self.first_moment, state, "mean")
        load_array(self.second_moment, state, "square")


@compiled
def apply_adam_update(
    weights: np.ndarray,
    grads: np.ndarray,
    first_moment: np.ndarray,
    second_moment: np.ndarray,
    step_size: float,
    correction: float,
    decay_factor: float,
) -> bool:
    """Update the weights and both moments in place, and return whether all are finite."""
    real = weights.dtype.type  # An uncast Python float would promote float32 to float64.
    is_finite = True
    for i in range(len(weights)):
        m = real(BETA1) * first_moment[i] + real(1 - BETA1) * grads[i]
        v = real(BETA2) * second_moment[i] + real(1 - BETA2) * grads[i] * grads[i]
        first_moment[i] = real(0) if abs(m) < real(DENORMAL_THRESHOLD) else m
        second_moment[i] = real(0) if v < real(DENORMAL_THRESHOLD) else v
        weights[i] *= real(decay_factor)
        weights[i] -= real(step_size) * m / (np.sqrt(real(correction) * v) + real(EPSILON))
        is_finite &= abs(weights[i]) + v < real(math.inf)
    return is_finite
