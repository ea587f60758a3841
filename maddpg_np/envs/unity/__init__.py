"""Unity builds: the Udacity course's Tennis (API-4), and ML-Agents Release 1 or later (API 1.x)."""

from ..base import VectorEnv
from .api_v1 import MLAgentsEnv
from .api_v4 import UnityApi4Env
from .player import API_V4_SERVICE, Player


def connect(path: str, seed: int, show: bool, num_envs: int | None) -> VectorEnv:
    """Launch the build at `path`, with `num_envs` environments if its scene can provide them.

    A TrainingAreaReplicator takes a count of areas, and an area can hold several environments.
    The first launch therefore measures one area. Other scenes ignore the count.
    """
    env = launch_env(path, seed, show, num_areas=1)
    num_areas, remainder = divmod(num_envs or 0, env.num_envs)
    if num_areas > 1 and not remainder and isinstance(env, MLAgentsEnv) and env.slots.is_replicable:
        env.close()
        return launch_env(path, seed, show, num_areas)
    return env


def launch_env(path: str, seed: int, show: bool, num_areas: int) -> VectorEnv:
    """Launch a player. The gRPC service that it calls identifies its protocol."""
    player = Player(path, show)
    try:
        first_request = player.receive_request()
        if player.service == API_V4_SERVICE:
            return UnityApi4Env(player, first_request, seed)
        return MLAgentsEnv(player, first_request, seed, num_areas)
    except BaseException:
        player.close()
        raise
