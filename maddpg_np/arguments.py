"""The argparse subcommands and their flags. Importing this module does not import NumPy."""

import argparse
import difflib
import re
from collections.abc import Iterable
from typing import Any, NoReturn

from . import __version__
from .config import SETTINGS, parse_value
from .defaults import format_default
from .errors import MaddpgError
from .value_types import parse_number
from .values import Settings, to_flag_name

COMMANDS = {
    "train": "train agents (the default command)",
    "resume": "resume training from a run directory's checkpoint",
    "evaluate": "evaluate a saved policy without exploration noise",
    "watch": "render a saved policy",
    "export": "export a saved policy to ONNX",
    "compare": "train several configurations over many seeds, or compare existing runs",
    "gradcheck": "check every gradient against finite differences",
}
MAIN_SETTING_COUNT = 12  # --help lists the first fields of Config in their own group.


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MaddpgError(f"{message} (see --help)")


class SettingAction(argparse.Action):
    """Parse the value of a setting. A repeated flag merges its values if they are dicts."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        value = parse_value(self.dest, " ".join(values) if self.nargs else values)
        if isinstance(value, dict):
            value = getattr(namespace, self.dest, {}) | value
        setattr(namespace, self.dest, value)


def parse_variation(text: str) -> tuple[str, list[Any]]:
    """Parse SETTING=A,B or env-arg.KEY=A,B into the name of a setting and its values."""
    target, _, listing = text.partition("=")
    flag, _, key = target.strip().lstrip("-").partition(".")
    name = "env_args" if flag == "env-arg" else flag.replace("-", "_")
    if name not in SETTINGS or name == "seed" or bool(key) != (name == "env_args") or not listing:
        forms = "SETTING=A,B or env-arg.KEY=A,B, for any setting but the seed"
        raise MaddpgError(f"--vary must be {forms}, not {text!r}")
    if re.search(r"\d,0\d\d\b", listing):
        raise MaddpgError(f"--vary {text!r} is ambiguous; write 2000 or 2k, not 2,000")
    items = re.split(r",(?![^(\[{]*[)\]}])", listing)  # Split at the commas outside brackets.
    values = [parse_value(name, f"{key}={item}" if key else item.strip()) for item in items]
    if len(set(map(repr, values))) < len(values):
        raise MaddpgError(f"--vary {text!r} has a value twice")
    return name, values


def add_settings(parser: Parser, names: Iterable[str]) -> None:
    """Add a flag for each named field of Config."""
    main, more = parser.add_argument_group("settings"), parser.add_argument_group("more settings")
    for index, name in enumerate(names):
        metadata = SETTINGS[name].metadata
        help_text = metadata["help"].replace("%", "%%")
        if SETTINGS[name].default is not None:
            help_text += f" [{format_default(name)}]"
        options = {"action": SettingAction} | metadata["type"].flag_options
        group = main if index < MAIN_SETTING_COUNT else more
        group.add_argument(to_flag_name(name), dest=name, help=help_text, **options)


def add_arguments(parser: Parser, command: str) -> None:
    add = parser.add_argument
    number: dict[str, Any] = {"type": parse_number, "metavar": "N"}
    if command in ("train", "compare"):
        add("--out", metavar="DIR", help="output directory [a new one under runs/]")
    if command in ("train", "compare", "gradcheck"):
        add("--config", metavar="FILE", help="load settings from a config.json; flags override it")
        add_settings(parser, SETTINGS)
        parser.usage = "%(prog)s [options]" + (" [DIR ...]" if command == "compare" else "")
    if command in ("evaluate", "watch", "export"):
        add("path", metavar="PATH", help="run directory or policy file")
    if command in ("evaluate", "watch"):
        add("--env", help="environment to run in [the run directory's, else tennis]")
        add_settings(parser, ["env_args", "seed"])
    if command == "train":
        add("--version", action="version", version=__version__)
    elif command == "resume":
        add("path", metavar="PATH", help="run directory")
        add("--steps", **number, help="new total of timesteps, to extend the run")
        add("--episodes", **number, help="new total of episodes")
        add("--env", help="the run's environment, if it has moved or is not yet trusted")
        add_settings(parser, ["env_args", "workers"])
    elif command == "evaluate":
        add("--episodes", **number, help="number of episodes [100]")
        add("--json", action="store_true", help="print the result as JSON")
        add("--out", metavar="DIR", help="output directory for episodes.csv and its plot")
    elif command == "watch":
        add("--out", metavar="FILE.gif", help="write a GIF [a window, or with no display a GIF]")
        add("--seconds", type=float, metavar="N", help="duration to render [10]")
    elif command == "export":
        add("--out", metavar="FILE.onnx", required=True, help="output file; must not exist")
        add("--agent", metavar="NAME_OR_INDEX", help="agent whose actor is exported")
    elif command == "compare":
        add("directories", nargs="*", metavar="DIR", help="existing runs or studies to report on")
        vary = "values to compare; repeat the flag for a grid [the three variants]"
        add("--vary", type=parse_variation, action="append", metavar="SETTING=A,B", help=vary)
        add("--seeds", **number, help="runs per arm, with consecutive seeds from --seed [10]")
        add("--jobs", **number, help="concurrent runs [as many as cores and memory allow]")
        add("--scheduler", metavar="ADDRESS", help="Dask scheduler to train on [this machine]")


def suggest_flags(argument: str, parser: Parser) -> list[str]:
    """Return the flags of `parser` whose name, here or in other libraries, is the closest."""
    candidates: dict[str, list[str]] = {}
    for action in parser._actions:
        known_as = SETTINGS[action.dest].metadata["known_as"] if action.dest in SETTINGS else ()
        for flag in action.option_strings[:1]:
            for name in (flag, *known_as):
                candidates.setdefault(name.lstrip("-").replace("_", "-"), []).append(flag)
    name = argument.partition("=")[0].lstrip("-").replace("_", "-")
    matches = difflib.get_close_matches(name, candidates, n=1, cutoff=0.7)
    return candidates[matches[0]] if matches else []


def join_negative_numbers(argv: list[str]) -> list[str]:
    """Rewrite `--flag -1e3` as `--flag=-1e3`, since argparse takes such a number for a flag."""
    joined: list[str] = []
    for argument in argv:
        if re.match(r"-\.?\d", argument) and joined and re.fullmatch("--[a-z-]+", joined[-1]):
            argument = f"{joined.pop()}={argument}"
        joined.append(argument)
    return joined


def parse_arguments(argv: list[str]) -> tuple[str, Settings]:
    """Return the command and the arguments that were given; the Python API has the defaults."""
    parser = Parser()
    subparsers = parser.add_subparsers(dest="command")
    overview = "commands, each with its own --help:"
    overview += "".join(f"\n  {command:10} {summary}" for command, summary in COMMANDS.items())
    for command, summary in COMMANDS.items():
        subparser = subparsers.add_parser(
            command,
            description=overview if command == "train" else summary,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        add_arguments(subparser, command)
    if not argv or argv[0].startswith("-"):
        argv = ["train", *argv]
    namespace, unknown = parser.parse_known_args(join_negative_numbers(argv))
    arguments = vars(namespace)
    command = arguments.pop("command")
    if unknown:
        flags = suggest_flags(unknown[0], subparsers.choices[command])
        suggestion = f"; did you mean {' or '.join(flags)}?" if flags else ""
        parser.error(f"unrecognized argument {unknown[0]} for {command}{suggestion}")
    return command, arguments
