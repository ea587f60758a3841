"""The public functions `train` and `resume`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..config import Config
from ..defaults import resolve_config
from ..env_spec import EnvSpec, is_same_env, resolve_env_path
from ..envs import open_env
from ..errors import MaddpgError
from ..evaluation.baselines import measure_baselines
from ..storage import trust
from ..storage.checkpoint import ARCHITECTURE_SETTINGS, Checkpoint, read_learners
from ..storage.config_file import apply_overrides, read_settings, resolve_init_env
from ..storage.export import export_policy
from ..storage.run_directory import check_directory_empty, lock_directory, make_output_directory
from ..storage.tables import read_csv
from ..values import AUTO
from .callbacks import UserCallback
from .console import Console
from .memory import check_memory
from .runner import Result, Runner
from .state import RunState

SETTINGS_RESOLVED_ON_EXTENSION = "target", "eval_every", "eval_episodes"  # If they were auto.


def train(
    config: Config | None = None,
    out: str | Path | None = None,
    quiet: bool = False,
    keep_checkpoint: bool = True,
    callback: UserCallback | None = None,
) -> Result:
    """Train into the empty or missing directory `out`, or into a new one under runs/."""
    if not isinstance(config, Config | None):
        raise MaddpgError(f"config must be a Config, not {type(config).__name__}")
    user_config = resolve_init_env(config or Config())
    with Console(quiet) as console, create_run(user_config) as run:
        run_directory = make_output_directory(out, f"{run.config.variant}-seed{run.config.seed}")
        check_directory_empty(run_directory)
        with lock_directory(run_directory):
            check_directory_empty(run_directory)  # Another process may have used it meanwhile.
            trust.register_env_factory(user_config.env, run_directory)
            runner = Runner(run, run_directory, console, callback)
            return runner.complete_run(user_config, keep_checkpoint)


def resume(
    path: str | Path,
    steps: int | None = None,
    episodes: int | None = None,
    quiet: bool = False,
    keep_checkpoint: bool = True,
    callback: UserCallback | None = None,
    env: EnvSpec | None = None,
    env_args: dict[str, Any] | None = None,
    workers: int | str | None = None,
) -> Result:
    """Continue from a run directory's checkpoint, to a new total of `steps` or `episodes` if given.

    Extending a run that reached its target removes the target.
    """
    run_directory = Path(path).expanduser()
    is_extended = (steps, episodes) != (None, None)
    changes: dict[str, Any] = {"steps": steps, "episodes": episodes} if is_extended else {}
    if workers is not None:
        changes["workers"] = workers
    config, user_config = load_resume_configs(run_directory, env, env_args, changes)

    with lock_directory(run_directory), Console(quiet) as console:
        checkpoint = None
        if has_training_data(run_directory):
            checkpoint = Checkpoint(run_directory / "checkpoint.npz")
        with create_run(config, checkpoint) as run:
            trust.register_env_factory(config.env, run_directory)
            if checkpoint:
                run.load_checkpoint(checkpoint, is_extended)
                console.log(run.env.resume_warning)
            if is_extended and run.target_reached:
                console.log("The run has reached its target, so it continues without one.")
                run.config = replace(run.config, target=None)
                run.target_reached = False
            runner = Runner(run, run_directory, console, callback)
            return runner.complete_run(user_config, keep_checkpoint)


def load_resume_configs(
    run_directory: Path,
    env: EnvSpec | None,
    env_args: dict[str, Any] | None,
    changes: dict[str, Any],
) -> tuple[Config, Config]:
    """Return the settings to resume with, and the same with AUTO for those the user did not set."""
    path = run_directory / "config.json"
    saved = read_settings(path)
    if env and not is_same_env(saved["env"], resolve_env_path(env)):
        raise MaddpgError(
            f"--env is another environment than {saved['env']}; start a new run from this one "
            "with --init, or edit config.json if the environment was renamed"
        )
    user_settings = read_settings(path, True) | changes
    automatic = {name: AUTO for name, value in user_settings.items() if value == AUTO}
    resolved_again = ["workers", *(SETTINGS_RESOLVED_ON_EXTENSION if "steps" in changes else ())]
    changes = changes | {name: AUTO for name in resolved_again if name in automatic}
    config = apply_overrides(path, saved, env, env_args=env_args, **changes)
    return config, replace(config, **automatic)


def has_training_data(run_directory: Path) -> bool:
    """Return False only for a run that was killed before its checkpoint at step 0."""
    if (run_directory / "checkpoint.npz").exists() or (run_directory / "summary.json").exists():
        return True
    paths = [run_directory / "episodes.csv", run_directory / "diagnostics.csv"]
    return any(path.exists() and len(read_csv(path)["steps"]) for path in paths)


@contextmanager
def create_run(user_config: Config, checkpoint: Checkpoint | None = None) -> Iterator[RunState]:
    """Open the environments, resolve `user_config`, and yield a run at step 0. Writes no run files.

    The run starts from the networks of `--init`, unless the caller will load `checkpoint`.
    """
    user_config = resolve_init_env(user_config)
    source = None
    if user_config.init and not checkpoint:
        source = read_learners(user_config.init)
        inherited = [name for name in ARCHITECTURE_SETTINGS if getattr(user_config, name) == AUTO]
        user_config = replace(user_config, **{name: source.settings[name] for name in inherited})
    trust.add_to_allowlist(user_config.env, user_config.env_args)
    num_envs = None if user_config.courts == AUTO else user_config.courts
    use_masks = not checkpoint or checkpoint.uses_action_masks

    with open_env(user_config, num_envs, masks=use_masks) as env:
        if num_envs not in (None, env.num_envs):
            raise MaddpgError(f"--courts must be {env.num_envs} in this build, not {num_envs}")
        if stored := checkpoint or source:
            env.agents = stored.migrate_agents(env.agents)
        provisional_config = resolve_config(user_config, env.properties)
        check_memory(provisional_config, env.agents)  # Before the baselines, which can be slow.
        eval_config = replace(user_config, seed=user_config.seed ^ 1)
        with open_env(eval_config, env.num_eval_envs, masks=use_masks) as eval_env:
            step_limit = provisional_config.step_limit
            baselines, properties = measure_baselines(eval_env, env.properties, step_limit)
            run = RunState(resolve_config(user_config, properties), env, eval_env, baselines)
            export_policy(run.trainer.maddpg)  # Rejects an actor that policy.npz cannot express.
            if source:
                run.load_learners(source)
            yield run
