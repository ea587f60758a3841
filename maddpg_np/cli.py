"""The command line: parse the arguments, call the Python API, and print the result."""

import errno
import gc
import io
import json
import math
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import maddpg_np as api

from .arguments import parse_arguments
from .config import MAX_ARMS, SETTINGS, SINGLE_THREAD_ENVIRONMENT, Config
from .display import print_line
from .errors import MaddpgError, quote_command
from .values import Settings, format_arm_name, to_flag_name

MAX_ERROR_LENGTH = 2000  # characters


def make_config(settings: Settings, config_file: str | None) -> Config:
    if not config_file:
        return Config(**settings)
    from .storage.config_file import load_user_config  # Imports NumPy, which is slow.

    return load_user_config(config_file, **settings)


def make_arms(
    variations: list[tuple[str, list[Any]]], settings: Settings, config_file: str | None
) -> dict[str, Config]:
    """Return a named Config for each combination of the --vary values."""
    names = [name for name, _ in variations]
    for name in names:
        if name != "env_args" and (name in settings or names.count(name) > 1):
            raise MaddpgError(f"--vary: {to_flag_name(name)} is given twice")
    if (arm_count := math.prod(len(values) for _, values in variations)) > MAX_ARMS:
        raise MaddpgError(f"--vary: a study has at most {MAX_ARMS} arms, not {arm_count}")
    arms = {}
    for combination in product(*(values for _, values in variations)):
        varied: Settings = {}
        for name, value in zip(names, combination, strict=True):
            varied[name] = varied.get(name, {}) | value if isinstance(value, dict) else value
        env_args = settings.get("env_args", {}) | varied.get("env_args", {})
        arm_settings = settings | varied | {"env_args": env_args}
        arms[format_arm_name(varied)] = make_config(arm_settings, config_file)
    return arms


def run_compare(arguments: Settings) -> None:
    if directories := arguments.pop("directories", None):
        if flags := [to_flag_name(name) for name in arguments if name != "out"]:
            raise MaddpgError(f"compare DIR does not train, so it takes no {flags[0]}")
        api.compare(directories, **arguments)
        return
    config_file = arguments.pop("config", None)
    settings = {name: arguments.pop(name) for name in SETTINGS if name in arguments}
    if "vary" in arguments:
        api.compare(make_arms(arguments.pop("vary"), settings, config_file), **arguments)
    elif "variant" in settings:
        raise MaddpgError("--variant requires --vary; without it, compare trains every variant")
    else:
        api.compare(make_config(settings, config_file), **arguments)


def format_scores(result: dict[str, Any]) -> str:
    """Format the result of `evaluate` with one metric to a line, beside any standard error."""
    # The key se_NAME is used where another agent's return is already called NAME_se.
    error_keys = {name: f"se_{name}" if f"se_{name}" in result else f"{name}_se" for name in result}
    excluded = {"episodes", "cut_at", *error_keys.values()}
    metrics = [name for name in result if name not in excluded and result[name] is not None]
    width = max(map(len, ["episodes", *metrics]))
    text = f"{'episodes':{width}} {result['episodes']}"
    if result.get("cut_at"):
        text += f", truncated at {result['cut_at']:,} steps, so the scores are partial returns"
    for name in metrics:
        text += f"\n{name:{width}} {result[name]:.3f}"
        if (standard_error := result.get(error_keys[name])) is not None:
            text += f" (standard error {standard_error:.3f})"
    return text


def run_command(command: str, arguments: Settings) -> None:
    if command == "train":
        out, config_file = arguments.pop("out", None), arguments.pop("config", None)
        config = make_config(arguments, config_file)  # Validate before the slow imports.
        api.train(config, out)
    elif command == "resume":
        api.resume(**arguments)
    elif command == "evaluate":
        formatter = json.dumps if arguments.pop("json", False) else format_scores
        print(formatter(api.evaluate(**arguments)))
    elif command in ("watch", "export"):
        if path := getattr(api, command)(**arguments):
            print(f"Wrote {path}")
    elif command == "compare":
        run_compare(arguments)
    else:
        from .gradcheck import gradcheck

        config_file = arguments.pop("config", None)
        gradcheck(make_config(arguments, config_file))


def get_program_argv() -> list[str]:
    """Return the arguments that start this program again."""
    if not sys.argv[0].endswith(".py"):
        return [sys.argv[0]]
    if sys.prefix == sys.base_prefix:
        return ["python", sys.argv[0]]
    python = Path(sys.executable)  # The virtual environment may not be activated.
    if python.is_relative_to(Path.cwd()):  # PowerShell does not run a quoted path.
        python = python.relative_to(Path.cwd())
    return [str(python), sys.argv[0]]


def format_resume_command(argv: list[str], directory: Path) -> str:
    path = os.path.join(".", directory) if str(directory).startswith("-") else str(directory)
    if argv[:1] != ["compare"]:
        return quote_command([*get_program_argv(), "resume", path])
    has_out = any(argument.partition("=")[0] == "--out" for argument in argv)
    return quote_command([*get_program_argv(), *argv, *([] if has_out else ["--out", path])])


@contextmanager
def wrap_system_errors() -> Iterator[None]:
    """Convert an unwritable stdout or a corrupt Numba cache to a MaddpgError."""
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC):
            raise
        # Discard the buffered output, or the flush at exit fails too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:  # The reader has exited, as `head` does.
            sys.exit(1)
        raise MaddpgError(f"cannot write to stdout: {error.strerror}; free some space") from error
    except (EOFError, pickle.UnpicklingError) as error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals["__name__"] == "numba.core.caching":
                remedy = f"delete the .nbi files in {frame.f_locals['self'].cache_path}"
                raise MaddpgError(f"Numba's cache is corrupt; {remedy}") from error
        raise


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwind, to close environments.
    os.environ.update(SINGLE_THREAD_ENVIRONMENT)
    gc.set_threshold(100_000)  # Importing Numba and Matplotlib allocates many long-lived objects.
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may not cover the user's paths.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with wrap_system_errors():
            run_command(*parse_arguments(argv))
        return 0
    except MaddpgError as error:
        line = " ".join(str(error).splitlines())
        ellipsis = "..." if len(line) > MAX_ERROR_LENGTH else ""
        print(f"error: {line[:MAX_ERROR_LENGTH]}{ellipsis}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:  # A RunInterrupted has these two attributes.
        if directory := getattr(interrupt, "run_directory", None):
            resume_command = format_resume_command(argv, directory)
            print_line(f"Interrupted and saved. To resume:\n  {resume_command}")
        return 128 + getattr(interrupt, "signal_number", signal.SIGINT)
    finally:
        gc.freeze()  # Skip the garbage collection at exit.
