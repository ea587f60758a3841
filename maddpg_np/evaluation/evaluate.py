"""The `evaluate` command: the scores of a saved policy, without exploration noise."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ..config import MAX_EVAL_EPISODES, Config
from ..display import make_progress_bar
from ..env_spec import EnvSpec, format_env_spec
from ..envs import open_env
from ..envs.base import VectorEnv
from ..errors import MaddpgError
from ..storage import trust
from ..storage.config_file import read_settings, resolve_trusted_env
from ..storage.files import read_json, wrap_parse_errors, write_json
from ..storage.run_directory import check_directory_empty, make_output_directory
from ..storage.tables import write_csv
from .baselines import BASELINE_LABELS, BASELINE_METRICS, measure_baselines
from .metrics import summarize_episodes
from .policy import Policy, load_policy
from .rollout import evaluate_policy


def load_policy_and_config(
    path: str | Path, env: EnvSpec | None, env_args: dict[str, Any] | None, seed: int
) -> tuple[Policy, Config]:
    """Return the policy, and a Config for `env`, else for the run's environment, else Tennis."""
    file = Path(path).expanduser() / "config.json"
    stored = read_settings(file) if file.is_file() else Config().settings()
    env_settings = resolve_trusted_env(file, stored, env, env_args)
    config = Config(seed=seed, workers=stored["workers"], **env_settings)
    return load_policy(path, config.seed), config


@contextmanager
def open_eval_env(
    policy: Policy, config: Config, num_envs: int, show: bool = False
) -> Iterator[VectorEnv]:
    trust.add_to_allowlist(config.env, config.env_args)
    with open_env(config, num_envs, show, policy.uses_action_masks) as env:
        policy.check_fits(env.agents)
        yield env


def read_baselines(run_directory: Path, config: Config) -> dict[str, Any] | None:
    """Return a run's stored baselines, if they are complete and are for config's environment."""
    config_file = run_directory / "config.json"
    summary_file = run_directory / "summary.json"
    if not (config_file.is_file() and summary_file.is_file()):
        return None
    stored = read_settings(config_file)
    if stored["env"] != format_env_spec(config.env) or stored["env_args"] != config.env_args:
        return None
    summary = read_json(summary_file)
    keys = [f"{name}_{metric}" for name in BASELINE_LABELS for metric in BASELINE_METRICS]
    with wrap_parse_errors(summary_file):
        return {key: float(summary[key]) for key in keys} if set(keys) <= set(summary) else None


def evaluate(
    path: str | Path,
    episodes: int = 100,
    env: EnvSpec | None = None,
    env_args: dict[str, Any] | None = None,
    seed: int = 0,
    out: str | Path | None = None,
) -> dict[str, Any]:
    """Return the scores of a run directory or a policy file. `out` receives the episodes.

    The episodes run consecutively in one instance of the environment. Several instances would each
    repeat the first episodes of an environment that keeps state between episodes.
    """
    if not (isinstance(episodes, int) and 1 <= episodes <= MAX_EVAL_EPISODES):
        raise MaddpgError(f"--episodes must be from 1 to {MAX_EVAL_EPISODES:,}, not {episodes!r}")
    policy, config = load_policy_and_config(path, env, env_args, seed)
    baselines = read_baselines(Path(path).expanduser(), config)
    with open_eval_env(policy, config, 1) as eval_env:
        output_directory = None if out is None else make_output_directory(out, "")
        if output_directory:
            check_directory_empty(output_directory)
        with closing(make_progress_bar(episodes, "evaluating", quiet=False)) as bar:
            table = evaluate_policy(
                policy, eval_env, episodes, config.seed, on_episode=lambda _: bar.update()
            )
        baselines = baselines or measure_baselines(eval_env, eval_env.properties)[0]
    result = summarize_episodes(table, baselines) | baselines
    if output_directory:
        from .plots import plot_learning_curve  # Importing Matplotlib is slow.

        write_csv(output_directory / "episodes.csv", table)
        title = f"The saved policy, {eval_env.display_name}: a mean score of {result['score']:.2f}"
        plot_learning_curve(output_directory / "curve.png", table, title, result)
        write_json(output_directory / "evaluation.json", result)
    return result
