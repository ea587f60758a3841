"""Backpropagation: each layer's forward pass beside its backward pass.

B is the batch size, and `dx` is the gradient of the loss with respect to `x`. A layer caches the
values of its last forward pass that its backward pass needs. Precision follows the arrays.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from .jit import compiled, compiled_reduction

LAYER_NORM_EPSILON = 1e-5
NO_GRADIENT = np.empty((0, 0))


class Parameter:
    """A trainable array, and the gradient of the loss with respect to it."""

    def __init__(self, value: np.ndarray) -> None:
        self.value = value
        self.grad = np.zeros_like(value)


class Layer(ABC):
    @abstractmethod
    def forward(self, x: np.ndarray) -> np.ndarray:
        """Return the output y for the input x."""

    @abstractmethod
    def backward(self, dy: np.ndarray, compute_parameter_gradients: bool) -> np.ndarray:
        """Return dx for the last forward pass. `dy` may be overwritten."""

    def parameters(self) -> dict[str, Parameter]:
        return {}


def forward(layers: Sequence[Layer], x: np.ndarray) -> np.ndarray:
    for layer in layers:
        x = layer.forward(x)
    return x


def backward(
    layers: Sequence[Layer], dy: np.ndarray, compute_parameter_gradients: bool
) -> np.ndarray:
    for layer in reversed(layers):
        dy = layer.backward(dy, compute_parameter_gradients)
    return dy


class Dense(Layer):
    """y = x @ w + b, followed by an optional ReLU. x is (B, I), w is (I, O) and y is (B, O)."""

    def __init__(self, w: np.ndarray, b: np.ndarray, relu: bool, is_first: bool) -> None:
        self.w = Parameter(w)
        self.b = Parameter(b)
        self.relu = relu
        self.is_first = is_first  # The first layer's input is data, so dx is not computed.

    def forward(self, x: np.ndarray) -> np.ndarray:
        self.x = x
        self.y = x.dot(self.w.value)
        add_bias(self.y, self.b.value, self.relu)
        return self.y

    def backward(self, dy: np.ndarray, compute_parameter_gradients: bool) -> np.ndarray:
        if self.relu:
            relu_backward(dy, self.y)
        if compute_parameter_gradients:
            self.x.T.dot(dy, out=self.w.grad)
            sum_rows(dy, self.b.grad)
        return NO_GRADIENT if self.is_first else dy.dot(self.w.value.T)

    def parameters(self) -> dict[str, Parameter]:
        return {"w": self.w, "b": self.b}


class ActionInputLayer:
    """y = relu(z + scale * action @ w): add an action (B, A) to a layer's preactivation z (B, O).

    This equals a dense layer on the concatenated inputs, but one z can serve several actions.
    """

    def __init__(self, w: np.ndarray, scale: float = 1.0) -> None:
        self.w = Parameter(w)
        self.scale = scale

    def forward(self, z: np.ndarray, action: np.ndarray) -> np.ndarray:
        self.scaled_action = self.scale * action
        self.y = self.scaled_action.dot(self.w.value)
        add_bias(self.y.reshape(1, -1), z.reshape(-1), True)  # One long row, with z as its bias.
        return self.y

    def backward(self, dy: np.ndarray) -> np.ndarray:
        """Compute the gradient of w, and return dz."""
        relu_backward(dy, self.y)
        self.scaled_action.T.dot(dy, out=self.w.grad)
        return dy

    def action_backward(self, dy: np.ndarray) -> np.ndarray:
        """Return daction, without computing the gradient of w."""
        relu_backward(dy, self.y)
        return self.scale * dy.dot(self.w.value.T)


class LayerNorm(Layer):
    """y = (x - mean) / std over each row of x (B, I), with no gain or bias (Ba et al., 2016).

    Before a critic's output layer it bounds Q, also for actions outside the training data. That
    limits the overestimation which bootstrapping amplifies over a long horizon.
    """

    def forward(self, x: np.ndarray) -> np.ndarray:
        self.y = np.empty_like(x)
        self.std = np.empty(len(x), x.dtype)
        layer_norm_forward(x, self.y, self.std)
        return self.y

    def backward(self, dy: np.ndarray, compute_parameter_gradients: bool) -> np.ndarray:
        layer_norm_backward(dy, self.y, self.std)
        return dy


def tanh_backward(dy: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return dx, given y = tanh(x)."""
    return dy * (1 - y * y)


def softmax_forward(x: np.ndarray) -> np.ndarray:
    """Return the softmax of each row of x (B, A)."""
    y = np.exp(x - x.max(axis=1, keepdims=True))
    return y / y.sum(axis=1, keepdims=True)


def softmax_backward(dy: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return dx, given y = softmax(x)."""
    return y * (dy - (dy * y).sum(axis=1, keepdims=True))


@compiled
def add_bias(y: np.ndarray, b: np.ndarray, relu: bool) -> None:
    """Set y to y + b, or to relu(y + b), in one pass."""
    minimum = y.dtype.type(0 if relu else -np.inf)
    for i in range(y.shape[0]):
        for j in range(y.shape[1]):
            total = y[i, j] + b[j]
            y[i, j] = minimum if total < minimum else total  # This comparison propagates NaN.


@compiled
def relu_backward(dy: np.ndarray, y: np.ndarray) -> None:
    """Overwrite dy with dx = dy * (y > 0)."""
    zero = dy.dtype.type(0)
    for i in range(dy.shape[0]):
        for j in range(dy.shape[1]):
            dy[i, j] = dy[i, j] if y[i, j] > zero else zero


@compiled_reduction
def layer_norm_forward(x: np.ndarray, y: np.ndarray, std: np.ndarray) -> None:
    """Write the normalized rows of x (B, I) to y (B, I), and their standard deviations to std."""
    real = x.dtype.type
    width = x.shape[1]
    for i in range(len(x)):
        total = real(0)
        for j in range(width):
            total += x[i, j]
        mean = total / real(width)
        sum_of_squares = real(0)
        for j in range(width):
            sum_of_squares += (x[i, j] - mean) * (x[i, j] - mean)
        std[i] = math.sqrt(sum_of_squares / real(width) + real(LAYER_NORM_EPSILON))
        inverse_std = real(1) / std[i]
        for j in range(width):
            y[i, j] = (x[i, j] - mean) * inverse_std


@compiled_reduction
def layer_norm_backward(dy: np.ndarray, y: np.ndarray, std: np.ndarray) -> None:
    """Overwrite dy with dx = (dy - mean(dy) - y * mean(dy * y)) / std."""
    real = y.dtype.type
    width = y.shape[1]
    for i in range(len(y)):
        mean_dy = real(0)
        mean_dy_y = real(0)
        for j in range(width):
            mean_dy += dy[i, j]
            mean_dy_y += dy[i, j] * y[i, j]
        mean_dy /= real(width)
        mean_dy_y /= real(width)
        inverse_std = real(1) / std[i]
        for j in range(width):
            dy[i, j] = (dy[i, j] - mean_dy - y[i, j] * mean_dy_y) * inverse_std


@compiled
def sum_rows(x: np.ndarray, out: np.ndarray) -> None:
    """Set out to x.sum(axis=0)."""
    for j in range(x.shape[1]):
        out[j] = 0
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            out[j] += x[i, j]
