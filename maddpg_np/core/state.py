"""Helpers for `state_dict()` and `load_state_dict()`.

Each class lists its training state under literal keys. The keys are part of the checkpoint format,
so renaming an attribute does not change a file, and changing a key needs a migration.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

StateDict = dict[str, Any]  # Arrays and scalars, under keys such as "learners.0.actor.weights".


def add_prefix(prefix: str, state: Mapping[str, Any]) -> StateDict:
    return {prefix + key: value for key, value in state.items()}


def select_prefix(prefix: str, state: Mapping[str, Any]) -> StateDict:
    """Return the entries whose keys start with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def collect_state(components: Mapping[str, Any]) -> StateDict:
    """Merge the `state_dict()` of each component, with keys of the form "NAME.KEY"."""
    state: StateDict = {}
    for name, component in components.items():
        state |= add_prefix(f"{name}.", component.state_dict())
    return state


def load_components(components: Mapping[str, Any], state: StateDict) -> None:
    """The inverse of `collect_state`."""
    for name, component in components.items():
        component.load_state_dict(select_prefix(f"{name}.", state))


def load_array(destination: np.ndarray, state: StateDict, key: str) -> None:
    """Copy `state[key]` in place, because other objects may hold views of `destination`."""
    if np.shape(state[key]) != destination.shape:
        raise ValueError(f"{key} has shape {np.shape(state[key])}, expected {destination.shape}")
    destination[...] = state[key]
