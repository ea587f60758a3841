"""Reading and writing config.json. Reading never executes code."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numba
import numpy as np

from .. import __version__
from ..config import MAX_VALUE_LENGTH, SETTINGS, Config, parse_value
from ..env_spec import EnvSpec, is_same_env, resolve_env_path
from ..errors import MaddpgError
from ..values import AUTO, Settings, format_value
from . import trust
from .files import FORMAT_VERSION, read_json, wrap_parse_errors, write_json
from .migrations import migrate_settings

METADATA_KEYS = ("format", "versions", "not_chosen")


def serialize_config(config: Config) -> Settings:
    versions = {"maddpg-np": __version__, "numpy": np.__version__, "numba": numba.__version__}
    return {"format": FORMAT_VERSION, "versions": versions} | {
        name: SETTINGS[name].metadata["type"].to_json(value)
        for name, value in config.settings().items()
    }


def write_config(path: Path, config: Config, user_config: Config) -> None:
    """Write the resolved `config`, and list under "not_chosen" what is AUTO in `user_config`.

    The list repeats each value, so that a value that is edited later counts as the user's.
    """
    names = [name for name, value in user_config.settings().items() if value == AUTO]
    auto_resolved = [f"{name}={format_value(getattr(config, name))}" for name in names]
    write_json(path, serialize_config(config) | {"not_chosen": auto_resolved})


def deserialize_settings(path: Path, stored: Settings) -> Settings:
    """Return the validated settings of the file `path`, with any that Config does not have."""
    known: Settings = {}
    unknown: Settings = {}
    with wrap_parse_errors(path):
        try:
            for key, value in migrate_settings(stored).items():
                name = key.strip().lstrip("-").replace("-", "_")
                if len(repr((key, value))) > 2 * MAX_VALUE_LENGTH:
                    raise MaddpgError(f"a value has more than {MAX_VALUE_LENGTH:,} characters")
                if name in known:
                    raise MaddpgError(f"{name} is given twice")
                if name in SETTINGS:
                    value = parse_value(name, value) if isinstance(value, str) else value
                    known[name] = SETTINGS[name].metadata["type"].from_json(value, path.parent)
                elif name not in METADATA_KEYS:
                    unknown[name] = value
            return Config(**known).settings() | unknown
        except MaddpgError as error:
            raise MaddpgError(f"{path}: {error}") from None


def read_settings(path: Path, as_chosen: bool = False) -> Settings:
    """Return the settings that a run used. With `as_chosen`, auto-resolved ones are AUTO again."""
    stored = read_json(path)
    settings = deserialize_settings(path, stored)
    with wrap_parse_errors(path):
        auto_resolved = set(migrate_settings(stored).get("not_chosen", ()) if as_chosen else ())
    return {
        name: AUTO if f"{name}={format_value(value)}" in auto_resolved else value
        for name, value in settings.items()
    }


def resolve_trusted_env(
    path: Path, stored: Settings, env: EnvSpec | None, env_args: dict[str, Any] | None
) -> Settings:
    """Return the settings env and env_args: the given values, else the file's if trusted."""
    env_args = env_args or {}
    inherited = {key: value for key, value in stored["env_args"].items() if key not in env_args}
    if env is None:
        env = trust.resolve_env_factory(path, stored["env"])
        trust.check_trusted(path, env, inherited)
    elif is_same_env(stored["env"], resolve_env_path(env)):
        trust.check_trusted(path, None, inherited)
    else:
        if inherited:
            print(f"--env differs from the run's; ignoring env_args {inherited}.", file=sys.stderr)
        return {"env": env, "env_args": env_args}
    return {"env": env, "env_args": stored["env_args"] | env_args}


def resolve_init_env(config: Config) -> Config:
    """If `config` has `init` and no `env`, take the environment of that run, if it is trusted."""
    if config.env != AUTO or not config.init:
        return config
    path = Path(config.init, "config.json")
    stored = read_settings(path) if path.is_file() else Config().settings()
    return replace(config, **resolve_trusted_env(path, stored, None, dict(config.env_args)))


def apply_overrides(
    path: Path, stored: Settings, env: EnvSpec | None = None, **changes: Any
) -> Config:
    if unknown := [name for name in stored if name not in SETTINGS]:
        raise MaddpgError(f"{path}: {unknown[0]!r:.80} is not a setting")
    if changes.keys() & {"steps", "episodes"}:  # Either one replaces both stored limits.
        stored = stored | {"steps": None, "episodes": None}
    env_settings = resolve_trusted_env(path, stored, env, changes.get("env_args"))
    return Config(**stored | changes | env_settings)


def load_user_config(path: str | Path, **changes: Any) -> Config:
    """Load only the user-specified settings of a config.json or run directory, with `changes`."""
    file = find_config_file(path)
    return apply_overrides(file, read_settings(file, as_chosen=True), **changes)


def load_config(path: str | Path, env: EnvSpec | None = None, **changes: Any) -> Config:
    """Load a config.json or run directory. With any change, auto-resolved settings are AUTO again.

    The stored environment must be trusted, unless `env` replaces it.
    """
    file = find_config_file(path)
    return apply_overrides(file, read_settings(file, bool(env or changes)), env, **changes)


def find_config_file(path: str | Path) -> Path:
    file = Path(path).expanduser()
    return file / "config.json" if file.is_dir() else file
