"""The allowlist of environments that a file may load.

A run directory names an environment, which is code, and any string in its env_args may name code
too. Each value that the user has given is recorded as an empty file in the user's data directory.
"""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_data_path

from ..env_spec import EnvSpec, get_env_backend
from ..errors import MaddpgError, quote_command
from ..values import AUTO

process_allowlist: set[str] = set()  # Works even without a writable home directory.
env_factories: dict[Path, EnvSpec] = {}  # By the run directory that this process trained with it.


def find_code_references(env: EnvSpec | None, env_args: Mapping[str, Any]) -> dict[str, str]:
    """Map each command-line value that could select code to its flag."""
    references = {env: "--env"} if isinstance(env, str) and env not in ("tennis", AUTO) else {}
    for key, value in env_args.items():
        if "'" in repr(value) or '"' in repr(value):  # It contains a string, at any depth.
            references[f"{key}={value!r}"] = "--env-arg"
    return references


def get_marker_path(reference: str) -> Path:
    digest = hashlib.sha256(reference.encode(errors="backslashreplace")).hexdigest()
    return user_data_path("maddpg-np", appauthor=False) / "trusted" / digest


def add_to_allowlist(env: EnvSpec | None, env_args: Mapping[str, Any]) -> None:
    for reference in find_code_references(env, env_args):
        process_allowlist.add(reference)
        with suppress(OSError, RuntimeError):  # RuntimeError: there is no home directory.
            get_marker_path(reference).parent.mkdir(parents=True, exist_ok=True)
            get_marker_path(reference).touch()


def is_trusted(reference: str) -> bool:
    with suppress(OSError, RuntimeError):
        return reference in process_allowlist or get_marker_path(reference).exists()
    return False


def check_trusted(path: Path, env: EnvSpec | None, env_args: Mapping[str, Any]) -> None:
    """Raise a MaddpgError unless these values from the file `path` are in the allowlist."""
    flags = []
    for reference, flag in find_code_references(env, env_args).items():
        if not is_trusted(reference):
            flags += [flag, reference if reference.isprintable() else ascii(reference)]
    if flags:
        raise MaddpgError(
            f"{path} specifies an untrusted env or env_args value, and loading it can execute "
            f"code; to allow it, add: {quote_command(flags)}"
        )


def register_env_factory(env: EnvSpec, run_directory: Path) -> None:
    """Record a run's class or function, since config.json stores only its name."""
    if callable(env):
        env_factories[run_directory.resolve()] = env


def resolve_env_factory(path: Path, env: EnvSpec) -> EnvSpec:
    """Return the registered factory if the file `path` names one as `env`, or else `env`."""
    if get_env_backend(env) != "python":
        return env
    if path.parent.resolve() not in env_factories:
        remedy = "pass it as `env` again, or name it with --env pettingzoo:FILE:NAME"
        raise MaddpgError(f"{path} names {env!r:.80}, a function or class from Python; {remedy}")
    return env_factories[path.parent.resolve()]
