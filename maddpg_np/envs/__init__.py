"""The environment backends. Each implements base.VectorEnv."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from threadpoolctl import threadpool_limits

from ..config import Config
from ..env_spec import PYTHON_BACKENDS, parse_env_spec
from ..errors import MaddpgError, import_optional
from .base import VectorEnv, add_finite_checks
from .seeding import preserve_global_rng_state


@contextmanager
def open_env(
    config: Config, num_envs: int | None = None, show: bool = False, masks: bool = True
) -> Iterator[VectorEnv]:
    """Create the environment that config.env names, which can execute the user's code.

    num_envs=None selects the backend's default. `show` enables rendering. masks=False ignores
    action masks, for a policy that was trained without them. Unity is seeded only here.
    """
    with (
        preserve_global_rng_state(),
        closing(make_env(config, num_envs, show, masks)) as env,
        threadpool_limits(1),  # Products of small matrices are fastest on one thread.
    ):
        add_finite_checks(env)
        yield env


def make_env(config: Config, num_envs: int | None, show: bool, masks: bool) -> VectorEnv:
    """Import only the backend that config.env needs, and construct it."""
    backend, source, _ = parse_env_spec(config.env)
    if config.env_args and backend not in PYTHON_BACKENDS:
        raise MaddpgError(f"--env-arg is for Gymnasium and PettingZoo; {backend} takes no options")
    if backend == "tennis":
        from .tennis import TennisEnv

        return TennisEnv(num_envs)
    if backend == "unity":
        for module in ("grpc", "google.protobuf"):
            import_optional(module, extra="unity")
        from .unity import connect

        return connect(source, config.seed % 2**31, show, num_envs)
    extra = "pettingzoo" if backend == "pettingzoo" else "gymnasium"
    import_optional(extra, extra)
    from .adapters.vector_env import ParallelVectorEnv

    return ParallelVectorEnv(config, num_envs, show, masks)
