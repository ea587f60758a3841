"""Inference with trained actors: observations in, actions without exploration noise out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from ..core.discrete import make_actor
from ..core.environment import AgentSpec, make_slices
from ..core.layers import Dense
from ..core.networks import Actor
from ..envs.spaces import ACTION_MASK_KEY, CONVERSION_ERRORS, AgentSpaces, get_action_mask
from ..errors import MaddpgError
from ..storage.files import Arrays, read_arrays, wrap_parse_errors


def load_policy(path: "str | Path | Policy", seed: int | None = None) -> "Policy":
    """Load a policy file or a run directory's. `seed` is for a policy that samples its actions."""
    if isinstance(path, Policy):  # the file may have changed since it was loaded
        return Policy(path.arrays, seed, path.path)
    file = Path(path).expanduser()
    file = file / "policy.npz" if file.is_dir() else file
    with wrap_parse_errors(file):
        return Policy(read_arrays(file), seed, Path(path))


class Policy:
    """One actor for each agent, or a single actor for all agents."""

    def __init__(self, arrays: Arrays, seed: int | None = None, path: Path = Path()) -> None:
        self.arrays = arrays
        self.path = path
        indices = range(sum(key.endswith("_w0") for key in arrays) or 1)
        self.actors = [read_actor(arrays, i) for i in indices]
        self.spaces = [AgentSpaces.from_agent(actor.agent) for actor in self.actors]
        self.is_stochastic = [bool(arrays.get(f"a{i}_draws", False)) for i in indices]
        names = enumerate(arrays.get("agents", ()))
        self.actor_indices = {str(name): i % len(self.actors) for i, name in names}
        self.obs_slices = make_slices(actor.agent.obs_size for actor in self.actors)
        self.rng = np.random.default_rng(seed)

    def __fspath__(self) -> str:
        """Let evaluate(), watch() and export() take a loaded policy as their `path`."""
        return str(self.path)

    def __call__(self, observations: Any, infos: Any = None) -> Any:
        """Return actions in the environment's units, in the form that `observations` has.

        - A Gymnasium observation and its info give a member of the action space.
        - PettingZoo's dicts of observations and infos give a dict of such members.
        - An array (..., agents, obs_size) of flat observations gives an array of flat actions.
        """
        if self.is_keyed_by_agent(observations):
            return self.predict_by_name(observations, infos)
        spaces = self.spaces[0]
        if spaces.is_single_agent and not is_flat_batch(spaces, observations):
            return self.predict_member(0, flatten_observation(spaces, observations, infos))
        obs = to_float_array(observations)
        if len(self.actors) == 1:
            return self.predict_batch(0, obs)
        action_counts = {spaces.action_space.element_count for spaces in self.spaces}
        if obs.shape[-2:-1] != (len(self.actors),) or len(action_counts) > 1:
            raise MaddpgError(
                "the policy takes a dict of observations by agent name, or, for agents of equal "
                f"sizes, an array with a row for each of its {len(self.actors)} agents"
            )
        actions = [self.predict_batch(i, obs[..., i, :]) for i in range(len(self.actors))]
        return np.stack(actions, axis=obs.ndim - 2)

    def is_keyed_by_agent(self, observations: Any) -> bool:
        """A Gymnasium observation is so only if wrapped as {name: obs}, unlike its own Dict."""
        if not isinstance(observations, Mapping):
            return False
        spaces = self.spaces[0]
        keys = list(spaces.observation_space.keys)
        return not spaces.is_single_agent or list(observations) == [spaces.agent.name] != keys

    def predict_by_name(self, observations: Mapping[Any, Any], infos: Any) -> dict[Any, Any]:
        """Omit an agent whose action mask is all zeros, as it often is after its last step."""
        if unknown := [name for name in observations if str(name) not in self.actor_indices]:
            raise MaddpgError(f"the policy has agents {list(self.actor_indices)}, not {unknown}")
        if get_action_mask(infos) is not None:
            raise MaddpgError("observations is a dict by agent name, so infos must be one too")
        actions = {}
        for name, obs in observations.items():
            index = self.actor_indices[str(name)]
            spaces = self.spaces[index]
            info = None if infos is None else infos.get(name) or {}
            flat_obs = flatten_observation(spaces, obs, info)
            if not spaces.agent.masked or flat_obs[spaces.agent.action_mask_slice].any():
                actions[name] = self.predict_member(index, flat_obs)
        return actions

    def predict_member(self, index: int, flat_obs: np.ndarray) -> Any:
        check_flat_observations(self.spaces[index], flat_obs)
        return self.spaces[index].convert_actions(self.run_actor(index, flat_obs))[0]

    def predict_batch(self, index: int, flat_obs: np.ndarray) -> np.ndarray:
        check_flat_observations(self.spaces[index], flat_obs)
        agent = self.actors[index].agent
        outputs = self.run_actor(index, flat_obs).reshape(*flat_obs.shape[:-1], agent.action_size)
        actions = agent.unscale_action(outputs)
        return actions if agent.discrete_branches else actions.astype(np.float32)

    def run_actor(self, index: int, flat_obs: np.ndarray) -> np.ndarray:
        """Return actions (B, action_size), in [-1, 1] or one-hot, for B flat observations."""
        actor = self.actors[index]
        obs = flat_obs.reshape(-1, actor.agent.obs_size)
        return actor.sample_action(obs, self.rng) if self.is_stochastic[index] else actor.act(obs)

    def act(self, obs: np.ndarray) -> np.ndarray:
        """Return joint actions (E, A), as a VectorEnv takes them, for joint observations (E, O)."""
        if len(self.actors) == 1:
            return self.run_actor(0, obs).reshape(len(obs), -1)
        slices = enumerate(self.obs_slices)
        return np.hstack([self.run_actor(i, obs[:, columns]) for i, columns in slices])

    @property
    def uses_action_masks(self) -> bool:
        return any(actor.agent.masked for actor in self.actors)

    def check_fits(self, agents: Sequence[AgentSpec]) -> None:
        """Raise unless the actors have the sizes, bounds and masks of an environment's `agents`."""
        actors = self.actors * len(agents) if len(self.actors) == 1 else self.actors
        if len(actors) != len(agents):
            raise MaddpgError(f"the policy has {len(actors)} agents, but --env has {len(agents)}")
        for actor, agent in zip(actors, agents, strict=True):
            # A file may omit or broadcast the bounds, and does not store is_symmetric.
            expected = replace(
                agent, low=actor.agent.low, high=actor.agent.high, is_symmetric=False
            )
            bounds = actor.agent.bounds.astype(np.float32), agent.bounds.astype(np.float32)
            if actor.agent != expected or not np.array_equal(*bounds):
                raise MaddpgError(
                    f"the policy has {actor.agent}, but {agent.name} in --env has {agent}"
                )


def to_float_array(values: Any) -> np.ndarray:
    """Return `values` as float32, or an empty array if they are not a regular array of numbers."""
    try:
        return np.asarray(values, np.float32)
    except CONVERSION_ERRORS:
        return np.empty(0, np.float32)


def is_flat_batch(spaces: AgentSpaces, obs: Any) -> bool:
    """Return whether `obs` is a batch of flat observations, and not one member of the space."""
    space = spaces.observation_space
    if isinstance(obs, Mapping) or (isinstance(obs, tuple) and space.type == "Tuple"):
        return False
    shape = to_float_array(obs).shape
    return len(shape) > 1 and shape[-1] == spaces.agent.obs_size and shape != space.shape


def flatten_observation(spaces: AgentSpaces, obs: Any, info: Any) -> np.ndarray:
    """Return one observation as training flattens it. It may be flat already."""
    agent = spaces.agent
    flat_obs = np.empty(agent.obs_size, np.float32)
    has_mask = agent.masked and any(get_action_mask(each) is not None for each in (obs, info))
    try:
        spaces.write_values(obs, flat_obs)
    except MaddpgError:
        is_dict = isinstance(obs, Mapping)
        entries = [obs[key] for key in obs if key != ACTION_MASK_KEY] if is_dict else [obs]
        if len(entries) > 1 and not agent.spaces:
            raise MaddpgError(
                f"the policy file has no spaces, so flatten the observation of {agent.name} "
                f"without its {ACTION_MASK_KEY!r} entry, and pass any action mask in the info"
            ) from None
        values = to_float_array(entries).ravel()
        if len(entries) != 1 or values.size not in (agent.action_mask_slice.start, agent.obs_size):
            raise
        flat_obs[: values.size] = values
        if values.size == agent.obs_size and not has_mask:
            return flat_obs
    if agent.masked:
        if not has_mask and (info is None or spaces.observes_mask):
            raise MaddpgError(
                f"{agent.name} needs its action mask: pass both the observation and the info, "
                "as the environment returned them"
            )
        spaces.write_action_mask(obs, info, flat_obs)
    return flat_obs


def check_flat_observations(spaces: AgentSpaces, flat_obs: np.ndarray) -> None:
    agent = spaces.agent
    if flat_obs.shape[-1:] != (agent.obs_size,):
        raise MaddpgError(
            f"the policy takes arrays of shape (..., {agent.obs_size}), not {flat_obs.shape}, "
            "or dicts of observations and infos by agent name"
        )
    if not np.isfinite(flat_obs).all():
        raise MaddpgError(f"the observation of {agent.name} contains NaN or infinity")
    if agent.masked:
        mask = flat_obs[..., agent.action_mask_slice]
        if ((mask != 0) & (mask != 1)).any():
            raise MaddpgError(
                f"the flat observation of {agent.name} does not end with its action mask: "
                "pass the observation and the info as the environment returned them"
            )
        spaces.check_action_mask(flat_obs)


def read_layers(arrays: Arrays, index: int) -> list[Dense]:
    depth = next(n for n in count(1) if f"a{index}_w{n}" not in arrays)
    width = len(arrays[f"a{index}_w0"])
    layers = []
    for n in range(depth):
        w = np.asarray(arrays[f"a{index}_w{n}"], np.float32)
        b = np.asarray(arrays[f"a{index}_b{n}"], np.float32)
        if b.ndim != 1 or w.shape != (width, len(b)):
            raise ValueError(f"a{index}_w{n} has shape {w.shape}, not {(width, b.size)}")
        if not (np.isfinite(w).all() and np.isfinite(b).all()):
            raise ValueError(f"layer {n} of actor {index} contains NaN or infinity")
        layers.append(Dense(w, b, relu=n < depth - 1, is_first=n == 0))
        width = len(b)
    return layers


def read_actor(arrays: Arrays, index: int) -> Actor:
    """Return an instance of the class that training uses, so that both compute the same actions."""

    def read_tuple(key: str, item_type: type) -> tuple[Any, ...]:
        return tuple(map(item_type, np.ravel(arrays.get(f"a{index}_{key}", ()))))

    layers = read_layers(arrays, index)
    action_size = len(layers[-1].b.value)
    start = read_tuple("start", int)
    branches = read_tuple("choices", int) or (action_size,) * len(start)
    agent = AgentSpec(
        name=str(arrays["agents"][index]) if "agents" in arrays else f"actor {index}",
        obs_size=len(layers[0].w.value),
        action_size=action_size,
        low=read_tuple("low", float),
        high=read_tuple("high", float),
        discrete_branches=branches,
        start=start,
        masked=any(read_tuple("masked", bool)),
        spaces=str(arrays["spaces"][index], "utf-8") if "spaces" in arrays else "",
    )
    if (branches or agent.masked) and (sum(branches), len(branches)) != (action_size, len(start)):
        raise ValueError(f"the choices of actor {index} do not match its {action_size} outputs")
    if len(agent.low) != len(agent.high) or len(agent.low) not in (0, 1, action_size):
        raise ValueError(f"the bounds of actor {index} do not match its {action_size} outputs")
    return make_actor(agent, layers, np.float32)
