"""Import Matplotlib and draw a run's plots on an idle core, while this process keeps working."""

import math
import multiprocessing
import pickle
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from .callbacks import PeriodicCallback
from .state import RunState

START_DELAY_SECONDS = 0.5  # A shorter run would have to wait for the worker's imports.

# The worker needs no __main__ guard, and exits when its stdin closes, even if this process dies.
WORKER_CODE = """
import sys
sys.path[:] = sys.argv[1:]
import pickle
from maddpg_np.evaluation.plots import plot_run
plot_run(*pickle.load(sys.stdin.buffer))
"""


class PlotWorker(PeriodicCallback):
    """Call `submit_plots` and then `wait_for_plots`. Without a worker, the latter draws them."""

    def __init__(self, run: RunState, run_directory: Path) -> None:
        self.run = run
        self.run_directory = run_directory
        self.process: Any = None
        self.arguments: tuple[Any, ...] = ()
        self.next_time = time.monotonic() + START_DELAY_SECONDS

    def on_timer(self) -> float:
        import loky  # Slow to import. Its CPU count respects affinity and container quotas.

        is_study_job = multiprocessing.parent_process() is not None
        if "matplotlib.figure" not in sys.modules and not is_study_job and loky.cpu_count() > 1:
            with suppress(OSError):
                self.process = subprocess.Popen(
                    [sys.executable, "-c", WORKER_CODE, *sys.path],
                    stdin=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C must not reach it.
                )
        return math.inf

    def submit_plots(self, summary: dict[str, Any]) -> None:
        run = self.run
        config = replace(run.config, env="tennis", env_args={})  # The user's may not be picklable.
        tables = run.get_episodes(), run.eval_log.get_table()
        self.arguments = self.run_directory, config, run.env.display_name, *tables, summary
        if self.process:
            with suppress(OSError), self.process.stdin as pipe:
                pickle.dump(self.arguments, pipe)

    def wait_for_plots(self) -> None:
        """If the worker failed, draw in this process, which reports any error properly."""
        if not self.process or self.process.wait() != 0:
            from ..evaluation.plots import plot_run  # Slow to import.

            plot_run(*self.arguments)

    def close(self) -> None:
        if self.process:
            self.process.stdin.close()
            self.process.wait()
