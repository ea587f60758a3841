"""Stored training state: checkpoint.npz for `resume`, and learners.npz for `--init`."""

import json
import sys
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..core.environment import AgentSpec
from ..core.maddpg import Maddpg, make_sharing_groups
from ..core.state import StateDict
from ..errors import MaddpgError
from ..values import Settings
from .config_file import deserialize_settings, serialize_config
from .files import read_arrays, wrap_parse_errors, write_arrays
from .migrations import migrate_header, migrate_state

ARCHITECTURE_SETTINGS = "variant", "hidden", "actor_hidden", "action_scale", "layer_norm", "share"
HEADER_KEYS = "format", "config", "agents"
STREAMED_KEY = "trainer.replay.observations"  # The largest array. It is never in memory twice.
CHUNK_BYTES = 2**22


def format_agent_spec(agent: AgentSpec) -> str:
    """Return an entry of the stored `agents` array. Changing this text requires a migration."""
    actions = f"{agent.action_size} actions"
    if agent.discrete_branches:
        branches = zip(agent.discrete_branches, agent.start, strict=True)
        actions = " and ".join(f"{size} choices from {start}" for size, start in branches)
    if set(agent.low) - {-1} or set(agent.high) - {1}:
        actions += f" between {agent.low} and {agent.high}"
    mask = " with a mask" if agent.masked else ""
    return f"{agent.obs_size} observations and {actions}{mask}"


def write_state(path: Path, state: StateDict, maddpg: Maddpg) -> None:
    """Write `state` with a header that holds the settings and the agents' spaces."""
    header = {
        "config": json.dumps(serialize_config(maddpg.config)).encode(),
        "agents": [format_agent_spec(agent) for agent in maddpg.agents],
    }
    write_arrays(path, state | header)


class Checkpoint:
    """The validated content of a file that `write_state` wrote, in any released format."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with wrap_parse_errors(path):
            self.arrays = migrate_header(read_arrays(path))
            self.agents: list[str] = self.arrays["agents"].tolist()
            self.uses_action_masks = any("mask" in agent for agent in self.agents)
        self.settings: Settings = deserialize_settings(path, self.arrays["config"])
        if STREAMED_KEY in self.arrays:  # Free it before the replay buffer is allocated.
            shape = self.arrays[STREAMED_KEY].shape
            self.arrays[STREAMED_KEY] = np.broadcast_to(np.float32(0), shape)

    def migrate_agents(self, agents: list[AgentSpec]) -> list[AgentSpec]:
        """Before format 5, Unity behaviors that differ only in a final number shared a learner."""
        learner_count = sum(key.endswith(".actor.weights") for key in self.arrays)
        if 0 < learner_count < len(make_sharing_groups(agents, self.settings["share"])):
            return [replace(agent, agent_type="") for agent in agents]
        return agents

    def pop_state(self, maddpg: Maddpg, initial_state: StateDict) -> StateDict:
        """Check that the file fits `maddpg`, and hand over its state in the current format."""
        agents = [format_agent_spec(agent) for agent in maddpg.agents]
        if self.agents != agents:
            raise MaddpgError(f"{self.path} has agents with {self.agents}, but --env has {agents}")
        saved_groups = make_sharing_groups(maddpg.agents, self.settings["share"])
        groups = [learner.group for learner in maddpg.learners]
        if groups != saved_groups:
            raise MaddpgError(
                f"parameter-sharing groups differ: {self.path} has {saved_groups}, "
                f"but this run has {groups}; leave out --share and --no-share"
            )
        with wrap_parse_errors(self.path):
            state = migrate_state(self.arrays, maddpg, initial_state)
        self.arrays = {}
        return {key: value for key, value in state.items() if key not in HEADER_KEYS}

    def load_into(self, destination: Any, state: StateDict) -> None:
        """Call `destination.load_state_dict`. Missing keys are reported, unexpected ones rejected.

        A modified copy of this code can therefore add state, but never discards any.
        """
        initial_state = destination.state_dict()
        if unexpected := [key for key in state if key not in initial_state]:
            raise MaddpgError(f"{self.path} holds {unexpected[0]}, which this code would lose")
        with wrap_parse_errors(self.path):
            destination.load_state_dict(initial_state | state)
            if STREAMED_KEY in state:
                read_array_into(self.path, STREAMED_KEY, destination.state_dict()[STREAMED_KEY])
        if missing := [key for key in initial_state if key not in state]:
            print(f"{self.path} lacks {', '.join(missing)}; using initial values.", file=sys.stderr)


def read_array_into(path: Path, key: str, destination: np.ndarray) -> None:
    """Copy the archive's array `key`, if it has one, to `destination` in small chunks."""
    with zipfile.ZipFile(path) as archive:
        if f"{key}.npy" not in archive.namelist():  # A migration built it from other arrays.
            return
        with archive.open(f"{key}.npy") as file:
            np.lib.format.read_magic(file)
            _, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
            if is_fortran_order:
                raise ValueError(f"{key} is not in row-major order")
            for chunk in np.array_split(destination, destination.nbytes // CHUNK_BYTES + 1):
                content = file.read(chunk.size * dtype.itemsize)
                chunk[...] = np.frombuffer(content, dtype).reshape(chunk.shape)


def read_learners(run_directory: str) -> Checkpoint:
    """Read the learners of a run's saved policy. Formats 1 and 2 have only a checkpoint."""
    for name in ("learners.npz", "checkpoint.npz"):
        if Path(run_directory, name).exists():
            return Checkpoint(Path(run_directory, name))
    raise MaddpgError(f"--init must be a run directory, but {run_directory} has no learners.npz")
