"""Conversion between an agent's spaces and flat arrays, shared by training and inference."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..core.environment import AgentSpec
from ..errors import MaddpgError
from .space_spec import SpaceSpec

ACTION_MASK_KEY = "action_mask"  # in an observation or an info
MAX_INTEGER_BOX_VALUES = 1000  # an update evaluates the critic once for each discrete action
CONVERSION_ERRORS = (ValueError, TypeError, LookupError, OverflowError)


def format_one_line(value: Any) -> str:
    return " ".join(str(value).split())


def get_action_mask(obs_or_info: Any) -> Any:
    """Return the action mask in an observation or an info, or None."""
    return obs_or_info.get(ACTION_MASK_KEY) if isinstance(obs_or_info, Mapping) else None


def make_space_error(name: str, space: Any, reason: str) -> MaddpgError:
    return MaddpgError(f"{name} has the space {format_one_line(space):.200}, but {reason}")


@dataclass
class AgentSpaces:
    """If `agent.masked`, a flat observation ends with the action mask."""

    agent: AgentSpec
    observation_space: SpaceSpec  # without the action mask
    action_space: SpaceSpec
    is_single_agent: bool = False  # the environment is a gymnasium.Env
    observes_mask: bool = False  # the observation space declared the action mask

    @classmethod
    def from_gymnasium(
        cls,
        name: str,
        observation_space: Any,
        action_space: Any,
        masked: bool,
        is_single_agent: bool,
    ) -> "AgentSpaces":
        """`masked` applies only if the actions are discrete."""
        from gymnasium import spaces

        leaves: list[tuple[SpaceSpec, Any]] = []
        actions = describe_action_space(name, action_space, leaves)
        branches = tuple(count for spec, _ in leaves for count in spec.nvec)
        boxes = [space for spec, space in leaves if not spec.nvec]
        if branches and boxes:
            reason = "it mixes discrete and continuous actions; encode the discrete ones as floats"
            raise make_space_error(name, action_space, reason)

        masked = masked and bool(branches)
        entries = dict(observation_space) if isinstance(observation_space, spaces.Dict) else {}
        observes_mask = masked and entries.pop(ACTION_MASK_KEY, None) is not None
        observations = describe_space(
            name, spaces.Dict(list(entries.items())) if observes_mask else observation_space
        )
        if not (masked or observations.flat_size):
            raise make_space_error(name, observation_space, "it must flatten to at least one value")

        description = {
            "observation": observations.to_dict(),
            "action": actions.to_dict(),
            "single_agent": is_single_agent,
            "observes_mask": observes_mask,
        }
        agent = AgentSpec(
            name=name,
            obs_size=observations.flat_size + masked * actions.flat_size,
            action_size=actions.flat_size,
            low=tuple(bound for box in boxes for bound in box.low.ravel().tolist()),
            high=tuple(bound for box in boxes for bound in box.high.ravel().tolist()),
            discrete_branches=branches,
            start=tuple(start for spec, _ in leaves for start in spec.start),
            masked=masked,
            spaces=json.dumps(description, separators=(",", ":")),
        )
        return cls(agent, observations, actions, is_single_agent, observes_mask)

    @classmethod
    def from_agent(cls, agent: AgentSpec) -> "AgentSpaces":
        """Parse `agent.spaces`, which is untrusted. If it is empty, both spaces are flat."""
        value_count = agent.action_mask_slice.start
        branch_count = len(agent.discrete_branches)
        if not agent.spaces:
            actions = SpaceSpec("Box", (agent.action_size,))
            if branch_count:
                shape = (branch_count,) if branch_count > 1 else ()
                nvec = agent.discrete_branches
                actions = SpaceSpec("MultiDiscrete", shape, "int64", nvec, agent.start)
            return cls(agent, SpaceSpec("Box", (value_count,)), actions)
        description = json.loads(agent.spaces)
        observations = SpaceSpec.from_dict(description["observation"])
        actions = SpaceSpec.from_dict(description["action"])
        sizes = observations.flat_size, actions.flat_size, actions.element_count
        if sizes != (value_count, agent.action_size, branch_count or agent.action_size):
            raise ValueError(f"the spaces of {agent.name} do not match its actor")
        flags = description["single_agent"], description["observes_mask"]
        return cls(agent, observations, actions, *flags)

    def convert_actions(self, actions: np.ndarray) -> Any:
        """Return actor outputs (B, action_size) as a sequence of B members of the action space."""
        values = self.agent.unscale_action(actions)
        return self.action_space.unflatten(values.reshape(len(actions), -1))

    def write_observation(self, obs: Any, info: Any, out: np.ndarray) -> None:
        """Write the flat observation into `out` (obs_size,). A missing mask allows every action."""
        self.write_values(obs, out)
        if self.agent.masked:
            self.write_action_mask(obs, info, out)

    def write_values(self, obs: Any, out: np.ndarray) -> None:
        space = self.observation_space
        try:
            space.flatten(obs, out[: space.flat_size])
        except CONVERSION_ERRORS:
            reason = f"its observation {format_one_line(obs):.80} is not in it"
            raise make_space_error(self.agent.name, space, reason) from None

    def write_action_mask(self, obs: Any, info: Any, out: np.ndarray) -> None:
        space = self.action_space
        mask = get_action_mask(obs)
        try:
            allowed = space.flatten_mask(get_action_mask(info) if mask is None else mask)
        except CONVERSION_ERRORS:
            reason = "its action mask is neither flat nor structured as sample(mask) expects"
            raise make_space_error(self.agent.name, space, reason) from None
        if allowed.size != space.flat_size:
            reason = f"its action mask has {allowed.size} entries, not {space.flat_size}"
            raise make_space_error(self.agent.name, space, reason)
        out[self.observation_space.flat_size :] = allowed

    def check_action_mask(self, flat_obs: np.ndarray) -> None:
        """Raise unless the masks in `flat_obs` (..., obs_size) allow an action in every branch."""
        mask = flat_obs[..., self.observation_space.flat_size :]
        starts = [branch.start for branch in self.agent.branch_slices]
        if not np.maximum.reduceat(mask, starts, axis=-1).all():
            reason = "its action mask allows no action"
            raise make_space_error(self.agent.name, self.action_space, reason)


def describe_space(name: str, space: Any) -> SpaceSpec:
    from gymnasium import spaces

    if isinstance(space, spaces.Box | spaces.MultiBinary):
        type_name = "Box" if isinstance(space, spaces.Box) else "MultiBinary"
        return SpaceSpec(type_name, tuple(map(int, space.shape)), str(space.dtype))
    if isinstance(space, spaces.Discrete):
        return SpaceSpec("Discrete", (), str(space.dtype), [int(space.n)], [int(space.start)])
    if isinstance(space, spaces.MultiDiscrete):
        nvec, start = space.nvec.ravel().tolist(), space.start.ravel().tolist()
        return SpaceSpec("MultiDiscrete", space.shape, str(space.dtype), nvec, start)
    if isinstance(space, spaces.Dict):
        parts = [describe_space(name, part) for part in space.values()]
        return SpaceSpec("Dict", keys=list(space.keys()), spaces=parts)
    if isinstance(space, spaces.Tuple):
        return SpaceSpec("Tuple", spaces=[describe_space(name, part) for part in space])
    try:
        shape = (int(spaces.flatdim(space)),)
    except (ValueError, NotImplementedError, AttributeError):
        reason = "it must flatten to a fixed size; use a Box and pad the values"
        raise make_space_error(name, space, reason) from None
    if isinstance(space, spaces.OneOf):
        parts = [describe_space(name, part) for part in space.spaces]
        return SpaceSpec("OneOf", shape, spaces=parts)
    if isinstance(space, spaces.Text):
        return SpaceSpec("Text", shape, keys=space.character_list)
    return SpaceSpec("Custom", shape, flatten_custom=partial(spaces.flatten, space))


def describe_action_space(
    name: str, space: Any, leaves: list[tuple[SpaceSpec, Any]], path: str = "action"
) -> SpaceSpec:
    """Describe `space`, with nvec for all integers. Append each leaf's (spec, space) to leaves."""
    spec = describe_space(name, space)
    if spec.type in ("Dict", "Tuple") and spec.spaces:
        items = space.items() if spec.keys else enumerate(space)
        parts = [describe_action_space(name, s, leaves, f"{path}[{key!r}]") for key, s in items]
        return replace(spec, spaces=parts)
    if spec.type in ("Text", "OneOf", "Custom") or not spec.flat_size:
        reason = f"its {path} must be a non-empty Box, Discrete, MultiDiscrete or MultiBinary"
        raise make_space_error(name, space, reason)
    if spec.type == "MultiBinary":
        spec = replace(spec, nvec=[2] * spec.element_count, start=[0] * spec.element_count)
    elif spec.type == "Box" and not spec.is_float:
        counts = space.high.astype(float) - space.low + 1
        if counts.sum() > MAX_INTEGER_BOX_VALUES:
            reason = (
                f"its {path} has {counts.sum():.6g} integer values, and the limit is "
                f"{MAX_INTEGER_BOX_VALUES}; declare a bounded Box of floats and round in step()"
            )
            raise make_space_error(name, space, reason)
        start = space.low.astype(int).ravel().tolist()
        spec = replace(spec, nvec=counts.astype(int).ravel().tolist(), start=start)
    elif spec.type == "Box" and not space.is_bounded():
        reason = (
            f"its {path} needs finite bounds; declare them, or remove the ClipAction wrapper, "
            "which makes them infinite (actions always stay within the bounds)"
        )
        raise make_space_error(name, space, reason)
    leaves.append((spec, space))
    return spec
