"""Train a study's runs in local worker processes."""

import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import loky

from ..config import SINGLE_THREAD_ENVIRONMENT, Config
from ..storage.run_directory import RUN_FILES
from ..training.memory import get_memory_limit
from ..training.signals import GRACE_PERIOD_SECONDS, RunInterrupted, signal_main_thread
from ..training.train import resume, train


def get_default_job_count(run_memory: int) -> int:
    """Return how many runs of `run_memory` bytes fit the usable cores and memory at once."""
    return max(1, min(loky.cpu_count(), get_memory_limit() // run_memory))


def format_error(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def train_or_resume(config: Config, directory: Path) -> str:
    """Finish one run in a worker process. Return an error message, or "" on success."""
    try:
        if (directory / "checkpoint.npz").exists():
            options: dict[str, Any] = {"env": config.env, "env_args": dict(config.env_args)}
            resume(directory, quiet=True, keep_checkpoint=False, workers=config.workers, **options)
        else:
            for file in directory.glob("*"):  # A run may be killed before its first checkpoint.
                if file.name.removesuffix(".partial") in RUN_FILES:
                    file.unlink()
            train(config, directory, quiet=True, keep_checkpoint=False)
    except RunInterrupted:
        os._exit(1)  # The run is saved, and the worker must not take another job.
    except Exception as error:
        return format_error(error)
    return ""


def initialize_worker(parent_pipe: Any) -> None:
    """Make this worker save its run and exit when the parent closes the pipe or dies."""

    def terminate_on_close() -> None:
        with suppress(OSError):  # Windows raises at the end of a pipe.
            parent_pipe.poll(None)
        while True:  # A run defers signals while it writes files.
            signal_main_thread(signal.SIGTERM)
            time.sleep(GRACE_PERIOD_SECONDS)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Between runs there is nothing to save.
    threading.Thread(target=terminate_on_close, daemon=True).start()


def run_local_jobs(
    runs: dict[Path, Config], job_count: int, on_job_done: Callable[[], Any]
) -> dict[Path, str]:
    """Train `job_count` runs at a time, and return the error message of each failed run.

    A pool that loses a process fails all of its jobs, so each process has its own pool.
    """
    read_end, write_end = loky.backend.get_context().Pipe(duplex=False)
    pending = list(runs)
    running: dict[Future[str], tuple[Path, Any]] = {}
    idle_pools: list[Any] = []
    errors = {}
    try:
        while pending or running:
            while pending and len(running) < job_count:
                pool = idle_pools.pop() if idle_pools else create_pool(read_end)
                run = pending.pop(0)
                running[pool.submit(train_or_resume, runs[run], run)] = run, pool
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                run, pool = running.pop(future)
                error = future.exception()
                if isinstance(error, loky.BrokenProcessPool):
                    errors[run] = "its worker process was killed, possibly for lack of memory"
                    pool.shutdown()
                else:
                    if message := format_error(error) if error else future.result():
                        errors[run] = message
                    idle_pools.append(pool)
                on_job_done()
    finally:
        if running:
            write_end.close()
        for pool in [*idle_pools, *(pool for _, pool in running.values())]:
            pool.shutdown()
    return errors


def create_pool(parent_pipe: Any) -> Any:
    return loky.ProcessPoolExecutor(
        1, initializer=initialize_worker, initargs=(parent_pipe,), env=SINGLE_THREAD_ENVIRONMENT
    )
