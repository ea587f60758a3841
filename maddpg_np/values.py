"""Formatting and comparison of settings."""

import html
from collections.abc import Mapping
from typing import Any

from .env_spec import format_env_spec

Settings = dict[str, Any]

AUTO: Any = "auto"  # The value of a setting that the user left unspecified.
EXECUTION_SETTINGS = ("workers",)  # These do not affect results, so comparisons ignore them.


def to_flag_name(name: str) -> str:
    return "--env-arg" if name == "env_args" else "--" + name.replace("_", "-")


def format_value(value: Any) -> str:
    """Format a value as it is written on the command line."""
    if isinstance(value, tuple | list):
        return " ".join(map(str, value))
    if isinstance(value, Mapping):
        return " ".join(f"{key}={value[key]!r}" for key in sorted(value))
    if callable(value):
        return format_env_spec(value)
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def is_same_value(first: Any, second: Any) -> bool:
    """Compare by value, and also as text, since files store only the name of an env factory."""
    return first == second or format_value(first) == format_value(second)


def find_changed_keys(*configs: Settings) -> list[str]:
    """Return the names of the settings whose values are not the same in all `configs`."""
    names = dict.fromkeys(name for config in configs for name in config)
    return [
        name
        for name in names
        if name not in EXECUTION_SETTINGS
        and not all(is_same_value(configs[0].get(name), other.get(name)) for other in configs)
    ]


def format_config_diff(saved: Settings, requested: Settings, *ignored: str) -> str:
    """Describe the settings that differ, or return an empty string."""
    differences = []
    for name in find_changed_keys(saved, requested):
        if name not in ignored:
            old, new = format_value(saved.get(name)), format_value(requested.get(name))
            differences.append(f"{to_flag_name(name)} was {old}, not {new}")
    return ", ".join(differences)


def format_arm_name(settings: Settings) -> str:
    """Name an arm of a study after its settings, for example "improved n-step=4 tau=0.01"."""
    return " ".join(
        format_value(value)
        if name in ("variant", "env_args")
        else f"{to_flag_name(name)[2:]}={format_value(value)}"
        for name, value in settings.items()
    )


def format_html_table(rows: list[tuple[Any, ...]]) -> str:
    cell = '<td style="text-align: left">{}</td>'
    lines = ("".join(cell.format(html.escape(format_value(x))) for x in row) for row in rows)
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"
