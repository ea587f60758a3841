"""Create instances of the user's environment, and reject those that cannot be trained."""

from collections import Counter
from typing import Any

import gymnasium

from ...env_spec import EnvSpec, parse_env_spec
from ...errors import MaddpgError
from .instances import GymnasiumInstance, Instance, PettingZooInstance
from .loader import load_env_factory

NO_RENDERING = "the environment does not render"
ONE_PER_PROCESS = "set --workers equal to --courts, as in --courts 4 --workers 4"
RUNNING_STATISTICS_WRAPPERS = {"NormalizeObservation", "NormalizeReward"}

open_instance_counts: Counter[tuple[str, ...]] = Counter()  # In this process, by environment.


class InstanceFactory:
    """A worker process receives this by pickle, and loads the environment's code itself."""

    def __init__(
        self, env: EnvSpec, options: dict[str, Any], use_masks: bool, registry: Any = ()
    ) -> None:
        gymnasium.registry.update(registry)
        self.env = env
        self.options = options
        self.use_masks = use_masks
        self.make_env, self.source_bytes = load_env_factory(env)
        self.key = parse_env_spec(env)
        spec = gymnasium.registry.get(self.key[1]) if isinstance(env, str) else None
        is_builtin = spec and str(spec.entry_point).startswith("gymnasium.envs.")
        self.may_use_global_rngs = not is_builtin  # Gymnasium's own use only their np_random.

    def __reduce__(self) -> tuple[Any, ...]:
        """Include the ids that the user's script registered, since a worker does not run it."""
        registry = {
            env_id: spec
            for env_id, spec in gymnasium.registry.items()
            if env_id == self.key[1] or getattr(spec.entry_point, "__module__", "") == "__main__"
        }
        return InstanceFactory, (self.env, self.options, self.use_masks, registry)

    def open_instance(self) -> Instance:
        try:
            env = self.make_env(**self.options)
        except Exception as error:
            if isinstance(error, TypeError):
                self.check_arguments(error)
            if isinstance(error, MaddpgError) or not open_instance_counts[self.key]:
                raise
            raise MaddpgError(
                f"another instance of the environment failed to open in this process "
                f"({error!r:.120}); if it allows one instance per process, {ONE_PER_PROCESS}"
            ) from error
        instance = get_adapter_class(env)(env, self.use_masks)
        open_instance_counts[self.key] += 1
        return instance

    def close_instance(self, instance: Instance) -> None:
        open_instance_counts[self.key] -= 1
        instance.env.close()

    def check_arguments(self, error: TypeError) -> None:
        """Raise a MaddpgError if `options` caused `error`, and not the environment's own code."""
        text = str(error)
        takes_no_arguments = "takes no arg" in text
        if "render_mode" in self.options and ("render_mode" in text or takes_no_arguments):
            raise MaddpgError(f"{NO_RENDERING}: it takes no render_mode") from None
        names_option = any(f"'{key}'" in text for key in self.options)
        if takes_no_arguments or (names_option and "argument" in text):
            raise MaddpgError(f"the environment rejects an --env-arg: {error}") from None
        if "required" in text and not error.__traceback__.tb_next:  # type: ignore[union-attr]
            raise MaddpgError(f"the environment needs an --env-arg: {error}") from None


def get_adapter_class(env: Any) -> type[GymnasiumInstance | PettingZooInstance]:
    if isinstance(env, gymnasium.Env):
        return GymnasiumInstance
    if hasattr(env, "agent_iter"):
        remedy = "if all agents act in every cycle, wrap it in pettingzoo.utils.aec_to_parallel"
        raise MaddpgError(f"--env gives a turn-based (AEC) environment; {remedy}")
    if not all(hasattr(env, method) for method in ("reset", "step", "close")):
        given = type(env).__name__
        raise MaddpgError(f"--env must give a ParallelEnv or a gymnasium.Env, not {given}")
    return PettingZooInstance


def check_wrappers(env: Any) -> None:
    """Reject running statistics, which differ between instances and are not saved."""
    while env is not None:
        names = RUNNING_STATISTICS_WRAPPERS & {cls.__name__ for cls in type(env).__mro__}
        if names and getattr(env, "update_running_mean", True):
            raise MaddpgError(
                f"remove the {names.pop()} wrapper: each instance has its own running statistics, "
                "which are not saved, and training already normalizes observations and values"
            )
        attributes = getattr(env, "__dict__", {})
        inner = attributes.get("env", attributes.get("aec_env"))
        env = None if inner is env else inner
