"""`compare`: train several configurations (arms) on the same seeds, and report the differences."""

import hashlib
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..config import MAX_ARMS, VARIANTS, Config
from ..display import make_progress_bar, print_line
from ..errors import MaddpgError
from ..storage.config_file import resolve_init_env
from ..storage.run_directory import check_directory_empty, lock_directory, make_output_directory
from ..training.memory import check_memory
from ..training.signals import RunInterrupted
from ..training.train import create_run
from ..values import AUTO
from .cluster import run_cluster_jobs
from .plan import Arm, find_run_directories, get_run_directory, write_plan
from .report import Study, get_common_scoring, is_finished, report_existing_runs, write_report
from .workers import get_default_job_count, run_local_jobs

MAX_SEEDS = 1000


def compare(
    config: Config | Mapping[str, Config] | Sequence[Any] | None = None,
    seeds: int = 10,
    out: str | Path | None = None,
    scheduler: str | None = None,
    quiet: bool = False,
    jobs: int | None = None,
) -> Study:
    """Train each arm on `seeds` consecutive seeds, starting at its own, and write a report.

    `config` is a Config, whose three variants are the arms, or a dict of named Configs. A second
    call with the same `out` trains only the unfinished runs. If a run fails, MaddpgError is raised
    after the report is written. A list of run or study directories gives only the report.
    """
    errors: dict[Path, str] = {}
    if isinstance(config, str | os.PathLike):
        config = [config]
    if isinstance(config, Sequence):
        study = report_existing_runs(config, out)
    else:
        if not isinstance(config, Mapping):
            config = {variant: replace(config or Config(), variant=variant) for variant in VARIANTS}
        study, errors = run_study(config, seeds, out, scheduler, quiet, jobs)
    if not quiet:
        print_line(f"{study.table}\nresults.md and curves.png are in {study.folder}")
    if errors:
        run_count = sum(map(len, study.summaries.values()))
        raise MaddpgError(
            f"{len(errors)} of {run_count} runs failed, as listed in {study.folder / 'results.md'};"
            f" the same command with --out {study.folder} retries them"
        )
    return study


def run_study(
    configs: Mapping[str, Config],
    seeds: int,
    out: str | Path | None,
    scheduler: str | None,
    quiet: bool,
    jobs: int | None,
) -> tuple[Study, dict[Path, str]]:
    """Return the study, and the error message of each failed run."""
    if not (isinstance(seeds, int) and 1 <= seeds <= MAX_SEEDS):
        raise MaddpgError(f"--seeds must be from 1 to {MAX_SEEDS}, not {seeds!r}")
    if jobs is not None and (scheduler or not isinstance(jobs, int) or jobs < 1):
        raise MaddpgError(f"--jobs must be 1 or more, and without --scheduler, not {jobs!r}")
    arms, run_memory = create_arms(configs)
    # Order by seed, so that an interrupted study has equally many runs of each arm.
    planned = [
        (name, replace(arm.config, seed=arm.config.seed + offset))
        for offset in range(seeds)
        for name, arm in arms.items()
    ]
    directory = make_output_directory(out, "compare")
    if not (directory / "study.json").exists():
        check_directory_empty(directory)
    runs = {get_run_directory(directory, name, config.seed): config for name, config in planned}
    with lock_directory(directory):
        write_plan(directory, arms, runs)
        pending = {run: config for run, config in runs.items() if not is_finished(run)}
        finished_count = len(runs) - len(pending)
        try:
            with make_progress_bar(len(runs), f"{len(runs)} runs", quiet, finished_count) as bar:
                if scheduler:
                    errors = run_cluster_jobs(pending, scheduler, bar.update)
                else:
                    job_count = jobs or get_default_job_count(run_memory)
                    errors = run_local_jobs(pending, job_count, bar.update)
        except KeyboardInterrupt:
            raise RunInterrupted(signal.SIGINT, directory) from None
        for run in errors:  # The report also counts a run that failed before it had a directory.
            make_output_directory(run, "")
        return write_report(find_run_directories(directory), directory, errors), errors


def create_arms(configs: Mapping[str, Config]) -> tuple[dict[str, Arm], int]:
    """Validate each config before any run starts. Return the arms, and the bytes a run needs."""
    if not 1 <= len(configs) <= MAX_ARMS:
        raise MaddpgError(f"a study has from 1 to {MAX_ARMS} arms, not {len(configs)}")
    if not all(isinstance(name, str) and name.strip() for name in configs):
        raise MaddpgError(f"arm names must be non-empty strings, not {list(configs)}")
    if len({get_run_directory(Path(), name, 0).name.lower() for name in configs}) < len(configs):
        raise MaddpgError(f"two of the arms {list(configs)} would share a directory; rename one")
    arms = {}
    scorings = set()
    run_memory = 0
    for name, config in configs.items():
        if not isinstance(config, Config):
            raise MaddpgError(f"arm {name!r} must be a Config, not {type(config).__name__}")
        if config.workers == AUTO:  # The study's jobs already use every core.
            config = replace(config, workers=0)
        config = resolve_init_env(config)
        with create_run(config) as run:
            arms[name] = Arm(config, hashlib.sha256(run.env.source_bytes).hexdigest())
            run_memory = max(run_memory, check_memory(run.config, run.env.agents))
            scorings.add(run.env.scoring)
    get_common_scoring(scorings)
    return arms, run_memory
