"""The mapping from the agents of a Unity scene to (environment index, agent index) slots."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...errors import MaddpgError

AgentInfo = tuple[str, Any]  # A behavior, written NAME?team=N, and an agent's AgentInfoProto.


class AgentSlot(NamedTuple):
    env_index: int
    agent_index: int


class AgentSlots:
    """Each agent group is one environment, and so is each agent without a group. The exception
    is a scene of only two agents, which is a single environment.

    Unity gives an agent a new id when it is re-enabled, and a group when the scene is reloaded.
    The new id takes the first free slot.
    """

    def __init__(self, messages: Sequence[Sequence[AgentInfo]], num_areas: int) -> None:
        """Derive the slots from the moment in the first `messages` with the most active agents."""
        active: dict[int, AgentInfo] = {}
        agents: list[AgentInfo] = []
        for infos in messages:
            active |= {info.id: (behavior, info) for behavior, info in infos}
            active = {agent_id: agent for agent_id, agent in active.items() if not agent[1].done}
            agents = max(agents, list(active.values()), key=len)
        if not agents:
            raise MaddpgError(f"no agent requested a decision in {len(messages)} steps")
        self.is_single_env = len(agents) <= 2 and num_areas == 1
        group_ids = {info.group_id for _, info in agents}
        self.has_groups = 0 not in group_ids and (len(group_ids) == 1 or not self.is_single_env)
        self.has_opponents = count_teams([behavior for behavior, _ in agents]) > 1
        envs: dict[Any, list[str]] = {}
        for behavior, info in agents:
            envs.setdefault(self.get_env_key(info), []).append(behavior)
        self.num_envs = len(envs)
        self.ignores_teams = not self.is_single_env and max(map(count_teams, envs.values())) == 1
        layouts = sorted({tuple(sorted(map(self.get_role, env))) for env in envs.values()})
        self.roles = layouts[0]
        if len(layouts) > 1:
            cause = "asymmetric teams" if self.has_opponents else "different areas, or SetModel"
            raise MaddpgError(
                "each agent group or ungrouped agent is trained as a copy of one environment, but "
                f"their behaviors differ: {' + '.join(layouts[0])} and {' + '.join(layouts[1])} "
                f"({cause}); give them the same behaviors, or train with mlagents-learn"
            )
        # The protocol does not tell which ungrouped agents share a replicated area.
        self.is_replicable = self.has_groups or len(self.roles) == 1
        self.info_by_role = {self.get_role(behavior): (behavior, info) for behavior, info in agents}
        self.env_index_by_key: dict[Any, int] = {}
        self.slot_by_id: dict[int, AgentSlot] = {}
        self.occupied: set[AgentSlot] = set()  # Slots whose agent is within an episode.
        for infos in messages:
            self.assign_slots(infos)

    def get_env_key(self, info: Any) -> Any:
        if self.is_single_env:
            return "scene"
        return ("group", info.group_id) if info.group_id else ("agent", info.id)

    def get_role(self, behavior: str) -> str:
        """Teams in separate environments share their roles."""
        return strip_team(behavior) if self.ignores_teams else behavior

    def make_agent_names(self) -> list[str]:
        """Return names such as Striker_0 or Tennis_team1, which need no quoting in a CSV header."""
        roles = self.roles if count_teams(self.roles) > 1 else map(strip_team, self.roles)
        names = [re.sub(r"\W+", "_", role.replace("?team=", "_team")) for role in roles]
        return [f"{name}_{i}" if names.count(name) > 1 else name for i, name in enumerate(names)]

    def assign_slots(self, infos: Sequence[AgentInfo]) -> list[AgentSlot]:
        """Return each agent's slot. New agents come last, by id, which is their enabling order."""
        slots = {}
        ordered = sorted(infos, key=lambda agent: (agent[1].id not in self.slot_by_id, agent[1].id))
        for behavior, info in ordered:
            slots[info.id] = self.slot_by_id.get(info.id) or self.allocate_slot(behavior, info)
            if info.done:
                self.occupied.discard(slots[info.id])
            else:
                self.occupied.add(slots[info.id])
        return [slots[info.id] for _, info in infos]

    def allocate_slot(self, behavior: str, info: Any) -> AgentSlot:
        env_key = self.get_env_key(info)
        free_envs = set(range(self.num_envs)) - {slot.env_index for slot in self.occupied}
        if env_key not in self.env_index_by_key and free_envs:
            env_index = min(free_envs - set(self.env_index_by_key.values()) or free_envs)
            assign_exclusively(self.env_index_by_key, env_key, env_index)
        for agent_index, role in enumerate(self.roles if env_key in self.env_index_by_key else ()):
            slot = AgentSlot(self.env_index_by_key[env_key], agent_index)
            if role == self.get_role(behavior) and slot not in self.occupied:
                assign_exclusively(self.slot_by_id, info.id, slot)
                return slot
        raise MaddpgError(f"an agent of {behavior} was added; all must exist when the scene starts")


def assign_exclusively(mapping: dict[Any, Any], key: Any, value: Any) -> None:
    """Set mapping[key] = value, and delete any other key that has this value."""
    for old_key in [old_key for old_key in mapping if mapping[old_key] == value]:
        del mapping[old_key]
    mapping[key] = value


def strip_team(behavior: str) -> str:
    return behavior.partition("?")[0]


def count_teams(behaviors: Sequence[str]) -> int:
    return len({behavior.partition("?")[2] for behavior in behaviors})
