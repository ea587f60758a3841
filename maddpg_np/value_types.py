"""The types of settings. Each parses, validates and serializes its own values."""

import argparse
import ast
import json
import re
from collections.abc import Mapping
from decimal import Decimal, DecimalException
from numbers import Real
from pathlib import Path
from typing import Any

from .env_spec import ENV_FORMS, format_env_spec, resolve_env_path
from .errors import MaddpgError

KEYWORDS = {"true": True, "false": False, "none": None}
LITERAL_KEY = "python literal"  # Wraps an env_args value that JSON would alter, such as a tuple.


def parse_number(text: str) -> int | float | str:
    """Parse 0.5, 400000, 400,000, 400k, 1.5M or 1e6. Return any other text unchanged."""
    digits = text.replace(",", "") if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+", text) else text
    try:
        value = float(Decimal(re.sub("[mM]$", "e6", re.sub("[kK]$", "e3", digits))))
    except (DecimalException, ValueError):
        return text
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


class ValueType:
    expected: str  # Completes the error message "--flag must be ...".
    flag_options: Mapping[str, Any] = {"metavar": "N"}  # for ArgumentParser.add_argument

    def parse(self, text: str) -> Any:
        """Convert command-line text. Text that does not parse is left for validate to reject."""
        return text

    def validate(self, value: Any) -> Any:
        """Return the value in its canonical type, or raise ValueError or TypeError."""
        raise NotImplementedError

    def to_json(self, value: Any) -> Any:
        return value

    def from_json(self, value: Any, directory: Path) -> Any:
        """Invert to_json. Relative paths start from `directory`, which contains the file."""
        return value


class Float(ValueType):
    def __init__(self, low: float = 0, high: float = 1e12) -> None:
        self.low, self.high = low, high
        self.expected = f"a number from {low:g} to {high:g}"

    def parse(self, text: str) -> Any:
        return parse_number(text.strip())

    def validate(self, value: Any) -> float:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not (is_number and self.low <= value <= self.high):
            raise ValueError
        return float(value)


class Integer(Float):
    def __init__(self, low: int = 0, high: int = 10**12) -> None:
        super().__init__(low, high)
        self.expected = f"an integer from {low} to {high:,}"

    def validate(self, value: Any) -> int:
        if not super().validate(value).is_integer():
            raise ValueError
        return int(value)


class Boolean(ValueType):
    expected = "true or false"
    flag_options: Mapping[str, Any] = {"action": argparse.BooleanOptionalAction}

    def parse(self, text: str) -> Any:
        return KEYWORDS.get(text.strip().lower(), text)

    def validate(self, value: Any) -> bool:
        if not isinstance(value, bool):
            raise TypeError
        return value


class Choice(ValueType):
    def __init__(self, *choices: str) -> None:
        self.choices = choices
        self.expected = f"one of {', '.join(choices)}"
        self.flag_options = {"metavar": "|".join(choices)}

    def validate(self, value: Any) -> str:
        if value not in self.choices:
            raise ValueError
        return str(value)


class Widths(ValueType):
    expected = "two to eight positive integers"
    flag_options: Mapping[str, Any] = {"metavar": "N", "nargs": "+"}

    def parse(self, text: str) -> Any:
        return tuple(map(parse_number, text.split()))

    def validate(self, value: Any) -> tuple[int, ...]:
        if not (isinstance(value, list | tuple) and 2 <= len(value) <= 8):
            raise ValueError
        return tuple(map(Integer(1).validate, value))


class Directory(ValueType):
    expected = "the path of a directory"
    flag_options: Mapping[str, Any] = {"metavar": "DIR"}

    def validate(self, value: Any) -> str:
        return str(Path(value).expanduser().absolute())

    def from_json(self, value: Any, directory: Path) -> Any:
        return directory / Path(value).expanduser() if isinstance(value, str) else value


class Env(ValueType):
    expected = ENV_FORMS
    flag_options: Mapping[str, Any] = {"metavar": "ENV"}

    def validate(self, value: Any) -> Any:
        return resolve_env_path(value)

    def to_json(self, value: Any) -> str:
        return format_env_spec(value)

    def from_json(self, value: Any, directory: Path) -> Any:
        return resolve_env_path(value, directory)


class EnvArgs(ValueType):
    expected = "a dict of numbers, strings, booleans, or lists or dicts of them"
    flag_options: Mapping[str, Any] = {"metavar": "KEY=VALUE"}

    def parse(self, text: str) -> dict[str, Any]:
        """Parse KEY=VALUE, where VALUE is true, false, none, a Python literal, or else a string."""
        key, separator, value = (part.strip() for part in text.partition("="))
        if not (key and separator):
            raise MaddpgError(f"--env-arg must be KEY=VALUE, not {text!r:.80}")
        if value.lower() in KEYWORDS:
            return {key: KEYWORDS[value.lower()]}
        try:
            return {key: ast.literal_eval(value)}
        except (ValueError, SyntaxError, TypeError):
            return {key: value}

    def validate(self, value: Any) -> dict[str, Any]:
        """Copy the arguments. Only literals are valid, since config.json must restore them."""
        env_args = ast.literal_eval(repr(to_builtin_types({} if value is None else {**value})))
        if not all(isinstance(key, str) for key in env_args):
            raise TypeError
        return env_args

    def to_json(self, value: Any) -> dict[str, Any]:
        return {
            key: item if is_json_safe(item) else {LITERAL_KEY: repr(item)}
            for key, item in value.items()
        }

    def from_json(self, value: Any, directory: Path) -> Any:
        if not isinstance(value, dict):
            return value
        return {
            key: ast.literal_eval(item[LITERAL_KEY]) if is_wrapped_literal(item) else item
            for key, item in value.items()
        }


def to_builtin_types(value: Any) -> Any:
    """Replace NumPy scalars with Python numbers, recursively."""
    if isinstance(value, dict):
        return {key: to_builtin_types(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(to_builtin_types, value))
    return value.item() if isinstance(value, Real) and hasattr(value, "item") else value


def is_wrapped_literal(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == [LITERAL_KEY]


def is_json_safe(value: Any) -> bool:
    try:
        return json.loads(json.dumps(value)) == value and not is_wrapped_literal(value)
    except TypeError:
        return False
