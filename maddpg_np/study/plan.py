"""study.json records a study's arms, so that runs with other settings are never added to it."""

import hashlib
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from ..config import VARIANTS, Config
from ..errors import MaddpgError
from ..storage.config_file import deserialize_settings, read_settings, serialize_config
from ..storage.files import FORMAT_VERSION, read_json, wrap_parse_errors, write_json
from ..storage.run_directory import check_not_symlink
from ..values import format_config_diff

ArmDirectories = dict[str, list[Path]]  # Each arm's run directories, in seed order.
MAX_NAME_LENGTH = 100  # Characters of an arm's name in a directory name.


class Arm(NamedTuple):
    config: Config  # Not resolved: it may contain AUTO.
    source_hash: str  # SHA-256 of the environment's source code.


def get_run_directory(study_directory: Path, arm_name: str, seed: int) -> Path:
    """Return a direct child of `study_directory`, whatever characters `arm_name` contains."""
    name = quote(arm_name, safe="=,+ ").replace(" ", "_")
    if len(name) > MAX_NAME_LENGTH:
        name = f"{name[:MAX_NAME_LENGTH]}-{hashlib.sha256(arm_name.encode()).hexdigest()[:8]}"
    return study_directory / f"{name}-seed{seed}"


def find_run_directories(study_directory: Path) -> ArmDirectories:
    with wrap_parse_errors(path := study_directory / "study.json"):
        names = [*read_json(path).get("arms", VARIANTS)]  # Formats 1 and 2 have no "arms".
        suffixes = {child.name.rpartition("-seed")[2] for child in study_directory.iterdir()}
        seeds = sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())
        arms = {
            name: [get_run_directory(study_directory, name, n) for n in seeds] for name in names
        }
    arms = {name: [run for run in runs if run.is_dir()] for name, runs in arms.items()}
    return {name: runs for name, runs in arms.items() if runs}


def write_plan(study_directory: Path, arms: dict[str, Arm], runs: dict[Path, Config]) -> None:
    """Write study.json, after checking that the existing arms and runs are unchanged."""
    if (study_directory / "study.json").exists():
        check_stored_arms(study_directory, arms)
    for run, config in runs.items():
        check_not_symlink(run)
        if (run / "config.json").exists():
            stored = read_settings(run / "config.json", as_chosen=True)
            if diff := format_config_diff(stored, config.settings()):
                raise MaddpgError(f"--out: {run} was created with other settings: {diff}")
    entries = {
        name: {"settings": serialize_config(arm.config), "task_code": arm.source_hash}
        for name, arm in arms.items()
    }
    write_json(study_directory / "study.json", {"arms": entries})


def check_stored_arms(directory: Path, arms: dict[str, Arm]) -> None:
    stored = read_json(path := directory / "study.json")
    if stored["format"] < FORMAT_VERSION:
        raise MaddpgError(
            f"--out: {directory} is from a release that trained differently, so it takes no "
            f"more runs; `compare {directory}` gives its report"
        )
    with wrap_parse_errors(path):
        for name, entry in {**stored["arms"]}.items():
            if name not in arms:
                raise MaddpgError(f"--out: {directory} has another arm, {name!r:.80}")
            settings = deserialize_settings(path, entry["settings"])
            if diff := format_config_diff(settings, arms[name].config.settings(), "seed"):
                raise MaddpgError(f"--out: {directory} was created with other settings: {diff}")
            if entry["task_code"] != arms[name].source_hash:
                raise MaddpgError(f"--out: the environment's code changed since {directory} began")
