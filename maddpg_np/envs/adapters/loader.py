"""Resolve --env to a factory function. Errors in the user's code keep their traceback."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from hashlib import sha256
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium

from ...env_spec import EnvSpec, parse_env_spec
from ...errors import MaddpgError

EnvFactory = Callable[..., Any]


def load_env_factory(env: EnvSpec) -> tuple[EnvFactory, bytes]:
    """Return the factory and its source code, where that is available."""
    if callable(env):
        return env, read_source(env)
    backend, source, name = parse_env_spec(env)
    if backend == "python":
        raise MaddpgError(f"--env {env} is only a name; use pettingzoo:FILE:NAME")
    if not (name or Path(source).is_absolute()):
        if backend == "gymnasium":
            return partial(make_gymnasium_env, source), b""
        if "/" in source or "-" in source:
            return get_registered_factory(source), b""
    module = import_source(source)
    factory = getattr(module, name, None) if name else find_env_factory(module, source, backend)
    if backend == "gymnasium" and not callable(factory):  # An id that the module registered.
        return partial(make_gymnasium_env, name), read_source(module)
    if not callable(factory):
        raise MaddpgError(f"--env: {source} has no function or class {name}")
    return factory, read_source(module) + read_source(inspect.getmodule(factory))


def make_gymnasium_env(env_id: str, /, **options: Any) -> Any:
    try:
        return gymnasium.make(env_id, **{"disable_env_checker": True} | options)
    except (gymnasium.error.NameNotFound, gymnasium.error.NamespaceNotFound) as error:
        remedy = f"If a package registers it, name its module: --env gymnasium:MODULE:{env_id}"
        raise MaddpgError(f"--env: {error} {remedy}") from None
    except gymnasium.error.Error as error:  # For example, a missing dependency.
        raise MaddpgError(f"--env: {error}") from None


def read_source(definition: Any) -> bytes:
    with suppress(OSError, TypeError):  # Built-in and interactive definitions have no source.
        if isinstance(definition, ModuleType):
            return Path(inspect.getfile(definition)).read_bytes()
        return inspect.getsource(definition).encode()
    return b""


def get_registered_factory(env_id: str) -> EnvFactory:
    """Look up an id in PettingZoo's registry, after importing the package that registers it."""
    import pettingzoo

    if not hasattr(pettingzoo, "make"):
        raise MaddpgError(f"--env: {env_id} is not a file, and this PettingZoo has no registry")
    from pettingzoo.env_registry.exceptions import FailedToImport, PettingZooRegistryError

    namespace = env_id.partition("/")[0]
    package = "mpe2" if namespace == "mpe" else namespace
    if package.isidentifier() and find_spec(package):
        import_module(package)
    try:
        spec = pettingzoo.spec("parallel", env_id)
    except (PettingZooRegistryError, ValueError) as error:
        raise MaddpgError(f"--env: {env_id} is not a file or a registered id: {error}") from None

    def make_env(**options: Any) -> Any:
        try:
            return pettingzoo.make("parallel", spec, **options)
        except FailedToImport as error:
            raise MaddpgError(f"--env: {error.__cause__}. {error}") from None

    return make_env


def import_source(source: str) -> ModuleType:
    """Import a file, DIRECTORY/MODULE, or an installed module."""
    path = Path(source)
    if not source.endswith(".py"):
        return import_by_name(path.name, path.parent if path.is_absolute() else None)
    if not path.is_file():
        raise MaddpgError(f"--env: there is no file {source}")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # The file may import others in its directory.
    root = next(parent for parent in path.parents if not (parent / "__init__.py").exists())
    if root != path.parent:  # The file is part of a package.
        return import_by_name(".".join(path.with_suffix("").relative_to(root).parts), root)
    module, registered_specs = execute_file(path, path.read_bytes())
    gymnasium.registry.update(registered_specs)  # Another file may have reused its ids since.
    return module


@cache
def execute_file(path: Path, code: bytes) -> tuple[ModuleType, dict[str, Any]]:
    """Execute each version of a file once. Return its module and the ids that it registered."""
    module = ModuleType(f"maddpg_np_env_{sha256(bytes(path) + code).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    previous = dict(gymnasium.registry)
    exec(compile(code, path, "exec"), vars(module))
    specs = gymnasium.registry.items()
    return module, {env_id: spec for env_id, spec in specs if spec is not previous.get(env_id)}


def import_by_name(name: str, directory: Path | None) -> ModuleType:
    if not name or name.startswith("."):
        raise MaddpgError(f"--env: there is no file or module {name}")
    if directory and str(directory) not in sys.path:
        sys.path.insert(0, str(directory))
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise MaddpgError(f"--env: there is no module {error.name}; is it installed?") from None


def find_env_factory(module: ModuleType, source: str, backend: str) -> EnvFactory:
    """Return the module's parallel_env function, or else its only environment class."""
    if callable(getattr(module, "parallel_env", None)):
        return module.parallel_env
    base = gymnasium.Env if backend == "gymnasium" else import_module("pettingzoo").ParallelEnv
    classes = {
        value
        for value in vars(module).values()
        if isinstance(value, type)
        and (issubclass(value, base) or hasattr(value, "agent_iter"))
        and not value.__module__.startswith(("pettingzoo.utils", "gymnasium.core"))
    }
    classes = {cls for cls in classes if issubclass(cls, base)} or classes
    classes = {cls for cls in classes if cls.__module__ == module.__name__} or classes
    if len(classes) == 1:
        return classes.pop()
    if not classes:
        raise MaddpgError(f"--env: {source} has no parallel_env function or {base.__name__} class")
    names = ", ".join(sorted(cls.__name__ for cls in classes))
    raise MaddpgError(f"--env: {source} has the environments {names}; name one as FILE:NAME")
