"""The memory that a run needs, and the limits that apply to it."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

from ..config import Config
from ..core.environment import AgentSpec
from ..core.maddpg import make_sharing_groups
from ..core.replay import get_field_sizes
from ..errors import MaddpgError

BASE_PROCESS_BYTES = 250 * 10**6  # Python, Numba and Matplotlib.
CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's Linux cgroup (v1 or v2) and of its ancestors."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        for directory in (Path(group), *Path(group).parents):
            path = CGROUPS / controllers / directory.relative_to("/") / file_name
            with suppress(OSError, ValueError):  # The file is missing, or it says "max".
                yield int(path.read_text())


def get_memory_limit() -> int:
    """Return the bytes that are available to all our processes together."""
    return min([psutil.virtual_memory().total, *read_cgroup_limits()])


def get_process_memory_limit() -> int:
    """Return the bytes that are available to this process, which `ulimit -v` may reduce."""
    if sys.platform == "linux":
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            return min(get_memory_limit(), limit - process.memory_info().vms + BASE_PROCESS_BYTES)
    return get_memory_limit()


def check_memory(config: Config, agents: Sequence[AgentSpec]) -> int:
    """Return an estimate of the run's bytes, or raise MaddpgError if they exceed the limit."""
    transition_size = sum(get_field_sizes(agents))
    layer_sizes = [transition_size // 2, *max(config.hidden, config.actor_hidden or (0,), key=max)]
    learner_count = len(make_sharing_groups(agents, config.share))
    float_counts = {
        "--replay-size": config.capacity * (transition_size + 4),
        "--hidden": 24 * learner_count * sum(a * b for a, b in pairwise(layer_sizes)),
        "--batch-size": 8 * learner_count * config.batch_size * sum(layer_sizes),
    }
    required = BASE_PROCESS_BYTES + 4 * sum(float_counts.values())
    available = get_process_memory_limit()
    if required > available:
        largest = max(float_counts, key=float_counts.__getitem__)
        raise MaddpgError(
            f"{largest} is too large for memory: the run needs about {required / 1e9:,.1f} GB, "
            f"and the limit is {available / 1e9:.1f} GB"
        )
    return required
