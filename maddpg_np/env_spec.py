"""Parsing of `--env`. Nothing here imports or runs an environment."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .errors import MaddpgError

EnvSpec = str | Callable[..., Any]  # From Python, also an environment class or factory.
PYTHON_BACKENDS = ("gymnasium", "pettingzoo", "python")  # Files store a factory as python:NAME.
ENV_FORMS = "tennis, gymnasium:ID, pettingzoo:MODULE or unity:PATH (from Python, also a class)"


def format_env_spec(env: EnvSpec) -> str:
    if isinstance(env, str):
        return env
    return f"python:{getattr(env, '__name__', type(env).__name__)}"


def parse_env_spec(env: EnvSpec) -> tuple[str, str, str]:
    """Split BACKEND:SOURCE[:NAME], where SOURCE is a path, a module or a registered id."""
    backend, _, source = format_env_spec(env).partition(":")
    match = re.fullmatch(r"(.{2,}):(\w[\w./-]*)", source)  # One letter is a Windows drive.
    return (backend, match[1], match[2]) if match and backend != "unity" else (backend, source, "")


def get_env_backend(env: EnvSpec) -> str:
    return parse_env_spec(env)[0]


def resolve_env_path(env: EnvSpec, base: Path = Path()) -> EnvSpec:
    """Make a path in `env` absolute, from `base`. An installed module or an id is unchanged."""
    if callable(env) or env in ("tennis", "auto"):
        return env
    backend, source, name = parse_env_spec(env) if isinstance(env, str) else ("", "", "")
    if backend not in ("unity", *PYTHON_BACKENDS) or not source:
        raise MaddpgError(f"--env must be {ENV_FORMS}, not {env!r:.80}")
    try:
        path = (base / Path(source).expanduser()).absolute()
        module = path.parent.joinpath(*path.name.split("."))
        if backend != "unity" and Path(f"{path}.py").is_file():
            source = f"{path}.py"
        elif backend == "unity" or source.endswith(".py") or is_module(module):
            source = str(path)
    except (OSError, ValueError, RuntimeError) as error:
        raise MaddpgError(f"--env {env!r:.80} is not a valid path: {error!s:.80}") from None
    return env if backend == "python" else f"{backend}:{source}" + (f":{name}" if name else "")


def is_module(path: Path) -> bool:
    return Path(f"{path}.py").is_file() or (path / "__init__.py").is_file()


def is_same_env(first: EnvSpec, second: EnvSpec) -> bool:
    """Return whether the specs differ at most in their directory. A factory matches any module."""
    backends, sources, names = zip(parse_env_spec(first), parse_env_spec(second), strict=True)
    if "python" in backends:
        return set(backends) <= set(PYTHON_BACKENDS)
    if set(backends) == {"unity"}:  # A build's file name differs between operating systems.
        return True
    modules = {Path(source).name.removesuffix(".py") for source in sources}
    return len(modules) == len(set(backends)) == len(set(names)) == 1
