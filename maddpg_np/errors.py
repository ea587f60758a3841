"""The package's exception, and helpers for error messages."""

import os
import shlex
import subprocess
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class MaddpgError(Exception):
    """Invalid input or a failed run. The message is one line with the cause and the remedy."""


def quote_command(argv: Iterable[str]) -> str:
    """Join arguments into a command line, quoted for this platform's shell."""
    return subprocess.list2cmdline(argv) if os.name == "nt" else shlex.join(argv)


def import_optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise a MaddpgError with the command that installs it."""
    try:
        return import_module(module)
    except (ImportError, TypeError, AttributeError) as error:  # The last two: version conflicts.
        cause = str(error).partition("\n")[0]
        raise MaddpgError(
            f"the `{extra}` extra is missing or broken ({cause}); "
            f'in a clone of maddpg-np, run: pip install ".[{extra}]"'
        ) from error
