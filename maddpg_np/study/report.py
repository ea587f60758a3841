"""Write a study's results.md and curves.png from existing run directories."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..display import format_html_image
from ..envs.scoring import MEAN_RETURN, Scoring, infer_scoring
from ..errors import MaddpgError
from ..evaluation.metrics import group_returns
from ..storage.config_file import read_settings
from ..storage.files import read_json, write_bytes
from ..storage.run_directory import check_directory_empty, make_output_directory
from ..storage.tables import Table, read_csv
from ..values import Settings, find_changed_keys, format_arm_name, to_flag_name
from .figure import StudyFigure
from .metrics import AGENT_RETURN_PREFIX, ArmSummaries, Summary
from .plan import ArmDirectories, find_run_directories
from .table import escape_markdown, format_comparison

MAX_SETTINGS_IN_NAME = 3  # Arms that differ in more settings are named by directory.


@dataclass(frozen=True)
class Study:
    """The result of `compare`."""

    folder: Path  # The output directory.
    summaries: ArmSummaries = field(repr=False)  # Each arm's summaries, in seed order.
    table: str  # The content of results.md.

    def _repr_markdown_(self) -> str:
        return f"{self.table}\n\n{format_html_image(self.folder / 'curves.png')}"


def is_finished(run: Path) -> bool:
    return (run / "summary.json").is_file()


def write_report(arms: ArmDirectories, output_directory: Path, errors: dict[Path, str]) -> Study:
    """Write results.md and curves.png. `errors` has the error messages of failed runs."""
    all_runs = [run for runs in arms.values() for run in runs]
    tables = {run: read_csv(run / "episodes.csv") for run in all_runs if is_finished(run)}
    settings = [read_settings(run / "config.json") for run in tables]
    scoring = get_common_scoring({infer_scoring(table) for table in tables.values()})
    summaries = {run: read_summary(run, table) for run, table in tables.items()}
    arm_summaries = {name: [summaries.get(run, {}) for run in arms[name]] for name in arms}
    arm_tables = {name: [tables.get(run, {}) for run in arms[name]] for name in arms}

    title = format_title(settings)
    text = f"{format_comparison(arm_summaries, scoring)}\n\n{escape_markdown(title)}."
    varied = [key for key in find_changed_keys(*settings) if key != "seed"]
    if any("workers=" in name for name in arms):  # It changes no result, so only --vary counts.
        varied.append("workers")
    if varied:
        text += f" The arms differ in {', '.join(map(to_flag_name, varied))}."
    text += "\n"
    if failed := [run for run in all_runs if run not in tables]:
        text += "\nFailed runs, each counted as the worst in every metric:\n\n"
        for run in failed:
            text += f"- {escape_markdown(run.name)}: {errors.get(run, 'not finished')}\n"
    write_bytes(output_directory / "results.md", text.encode())
    StudyFigure(arm_tables, arm_summaries, scoring).save(output_directory / "curves.png", title)
    return Study(output_directory, arm_summaries, text)


def get_common_scoring(scorings: set[Scoring]) -> Scoring:
    if len(scorings) > 1:
        raise MaddpgError("environments that are scored differently cannot be compared")
    return next(iter(scorings), MEAN_RETURN)


def read_summary(run: Path, episodes: Table) -> Summary:
    """Return the run's summary, with the saved policy's return for each agent or agent type."""
    summary = read_json(run / "summary.json")
    returns = group_returns(summary, episodes, "policy_")
    return summary | {AGENT_RETURN_PREFIX + name: value for name, value in returns.items()}


def format_title(settings: Sequence[Settings]) -> str:
    if not settings:
        return "No run finished"
    env_names = " and ".join(dict.fromkeys(Path(run["env"]).name for run in settings))
    seeds = [run["seed"] for run in settings]
    return f"On {env_names}, seeds {min(seeds)} to {max(seeds)}"


def report_existing_runs(paths: Sequence[Any], out: str | Path | None) -> Study:
    """Write a report on the run and study directories in `paths` into a new directory."""
    directories = list(dict.fromkeys(Path(path).expanduser() for path in paths))
    studies = [directory for directory in directories if (directory / "study.json").exists()]
    arms = group_runs([directory for directory in directories if directory not in studies])
    for study in studies:
        for name, runs in find_run_directories(study).items():
            arms[f"{study}: {name}" if len(directories) > 1 else name] = runs
    samples = [run for runs in arms.values() if (run := next(filter(is_finished, runs), None))]
    if not samples:
        raise MaddpgError("there is no finished run to compare")
    if len(directories) > 1:  # A single study may vary --env.
        check_same_env(samples)
    output_directory = make_output_directory(out, "compare")
    check_directory_empty(output_directory)
    return write_report(arms, output_directory, {})


def check_same_env(runs: list[Path]) -> None:
    """Environments that declare the same Scoring, as a simulator and its original, are the same."""
    descriptions: dict[Scoring | str, str] = {}
    for run in runs:
        env = read_settings(run / "config.json")["env"]
        scoring = infer_scoring(read_csv(run / "episodes.csv"))
        descriptions[env if scoring is MEAN_RETURN else scoring] = f"{run} uses {env}"
    if len(descriptions) > 1:
        examples = ", and ".join(list(descriptions.values())[:2])
        raise MaddpgError(f"runs of different environments cannot be compared: {examples}")


def group_runs(runs: list[Path]) -> ArmDirectories:
    """Group the runs that differ only in their seed into arms."""
    for run in runs:
        if not (run / "config.json").is_file():
            raise MaddpgError(f"{run} is not a run or study directory")
        if not is_finished(run):
            raise MaddpgError(f"{run} is not finished; resume it first")
    settings = {run: read_settings(run / "config.json") for run in runs}
    varied = [key for key in find_changed_keys(*settings.values()) if key != "seed"]
    groups: dict[tuple[str, int], dict[int, Path]] = {}  # Maps (name, repeat) to runs by seed.
    for run in runs:
        name = format_arm_name({key: settings[run].get(key) for key in varied})
        seed = settings[run]["seed"]
        repeat = 0  # The same settings and seed again, as after a code change, start a new arm.
        while seed in groups.setdefault((name, repeat), {}):
            repeat += 1
        groups[name, repeat][seed] = run
    use_names = 0 < len(varied) <= MAX_SETTINGS_IN_NAME and not any(repeat for _, repeat in groups)
    return {
        name if use_names else str(group[min(group)]): [group[seed] for seed in sorted(group)]
        for (name, _), group in groups.items()
    }
