"""Measures the tables of docs/performance.md back to back, and rewrites them.

    python benchmarks/measure.py [SECTION ...]

It needs Linux, two cores, the git history, the `test` extra and gymnasium[box2d]. The peers get a
virtual environment of their own, which is created on first use.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

BENCHMARKS = Path(__file__).resolve().parent
ROOT = BENCHMARKS.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

PAGE = ROOT / "docs" / "performance.md"
PEERS_VENV = Path(os.environ.get("PEERS_VENV", ROOT / ".venv-peers"))
PREVIOUS_RELEASE = "491c953"  # 0.4.0
CORES = sorted(os.sched_getaffinity(0))[-2:]
PEER_TIMEOUT_SECONDS = 180
PEER_SEEDS = range(500, 503)
SIMPLE_SPREAD = "pettingzoo:mpe2.simple_spread_v4"


class Measurement(NamedTuple):
    seconds: float
    peak_megabytes: float  # Of the largest process.
    output: str


def run_python(script, *argv, python=sys.executable, core_count=2, **env):
    command = ["taskset", "-c", ",".join(map(str, CORES[-core_count:])), python, script, *argv]
    start_time = time.perf_counter()
    options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | env}
    with subprocess.Popen(list(map(str, command)), **options) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, output
    return Measurement(time.perf_counter() - start_time, usage.ru_maxrss * 1024 / 1e6, output)


run_cli = partial(run_python, ROOT / "run.py")


@cache
def get_previous_cli():
    """Check out the previous release, fill its Numba cache, and return its command line."""
    subprocess.run(["git", "clone", "-q", "--no-checkout", ROOT, "previous"], check=True)
    subprocess.run(["git", "-C", "previous", "checkout", "-q", PREVIOUS_RELEASE], check=True)
    run_previous_cli = partial(run_python, "previous/run.py")
    fill_caches(run_previous_cli)
    return run_previous_cli


def fill_caches(cli):
    for env in ("tennis", SIMPLE_SPREAD):
        cli("--env", env, "--steps", 2000, "--final-episodes", 2)


def run_in_peers_venv(script, *argv):
    """Run a script on one core in the peers' environment, and return the JSON that it prints."""
    if not PEERS_VENV.exists():
        subprocess.run([sys.executable, "-m", "venv", PEERS_VENV], check=True)
        lists = ["-r", ROOT / "requirements.txt", "-r", BENCHMARKS / "requirements.txt"]
        subprocess.run([PEERS_VENV / "bin" / "pip", "install", "-q", *lists], check=True)
    options = {"python": PEERS_VENV / "bin" / "python", "core_count": 1, "PYTHONPATH": str(ROOT)}
    return json.loads(run_python(BENCHMARKS / script, *argv, **options).output.splitlines()[-1])


def measure_call(function, count):
    """Return the seconds of one call: the best mean of five rounds."""
    return min(timeit.repeat(function, number=count, repeat=5)) / count


def measure_tennis():
    yield (
        "Default Tennis command",
        "Mean",
        "Median",
        "Slowest",
        "Peak MB",
        "Mean, relative to 0.4.0",
    )
    for label, seeds in [("Cached", range(500, 520)), ("First run", range(500, 505))]:
        runs = {"0.4.0": [], "0.5.0": []}
        for seed, (name, cli) in product(
            seeds, [("0.4.0", get_previous_cli()), ("0.5.0", run_cli)]
        ):
            env = {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=".")} if label == "First run" else {}
            runs[name].append(cli("--seed", seed, **env))
        for name, measurements in runs.items():
            seconds = [each.seconds for each in measurements]
            ratio = mean(seconds) / mean(each.seconds for each in runs["0.4.0"])
            yield (
                f"{label}, seeds {seeds[0]} to {seeds[-1]}, {name}",
                *(f"{statistic(seconds):.1f} s" for statistic in (mean, median, max)),
                f"{max(each.peak_megabytes for each in measurements):.0f}",
                f"{ratio:.2f}",
            )


def copy_run(run_directory, count):
    """Yield copies of a run that differ in their stored seed."""
    for seed in range(count):
        copy = shutil.copytree(run_directory, f"copy{seed}", ignore=shutil.ignore_patterns("*.npz"))
        file = Path(copy, "config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"seed": seed}))
        yield copy


def measure_commands():
    yield "Command", "Seconds", "Peak MB"
    run_cli("--seed", 500, "--out", "run")
    run_cli("--seed", 500, "--hidden", 1024, 1024, "--steps", 100, "--out", "wide")
    for label, argv in [
        ("`--help`", ["--help"]),
        ("`--seed 0`, the README's command", ["--variant", "improved"]),
        ("`--steps 4M`", ["--steps", "4M", "--seed", 500]),
        ("CartPole, 50,000 steps", ["--env", "gymnasium:CartPole-v1", "--steps", "50k"]),
        (
            "`--init`, 100 episodes in one environment",
            ["--init", "run", "--courts", 1, "--episodes", 100],
        ),
        ("`resume` of a finished run", ["resume", "run"]),
        ("`resume` of a finished run, `--hidden 1024 1024`", ["resume", "wide"]),
        ("`evaluate`, 100 episodes", ["evaluate", "run"]),
        ("`evaluate`, 100 episodes, `--hidden 1024 1024`", ["evaluate", "wide"]),
        (
            "`evaluate --out`, 3,000 episodes",
            ["evaluate", "run", "--out", "many", "--episodes", 3000],
        ),
        ("`export`", ["export", "run", "--out", "run.onnx"]),
        ("`export`, `--hidden 1024 1024`", ["export", "wide", "--out", "wide.onnx"]),
        ("`watch`, a GIF of 10 s", ["watch", "run", "--out", "rally.gif"]),
        ("`compare --seeds 2`, which trains 6 runs", ["compare", "--seeds", 2]),
        ("`compare --seeds 2 --jobs 1`", ["compare", "--seeds", 2, "--jobs", 1]),
        ("`compare` of 200 existing runs", ["compare", *copy_run("run", 200)]),
        ("`gradcheck`", ["gradcheck"]),
    ]:
        measurement = run_cli(*argv)
        yield label, f"{measurement.seconds:.2f}", f"{measurement.peak_megabytes:.0f}"


def measure_workers():
    yield (
        "Two cores",
        "0.4.0",
        "`--workers 0`",
        "Default",
        "Speedup over 0.4.0",
        "Over `--workers 0`",
    )
    for label, env, steps in [
        ("simple_spread", SIMPLE_SPREAD, 50_000),
        ("BipedalWalker", "gymnasium:BipedalWalker-v3", 50_000),
        ("1 ms a step", f"gymnasium:{BENCHMARKS / 'slow_env.py'}", 20_000),
    ]:
        argv = "--env", env, "--steps", steps, "--seed", 500
        commands = [
            partial(get_previous_cli(), *argv),
            partial(run_cli, *argv, "--workers", 0),
            partial(run_cli, *argv),
        ]
        rounds = [[command().seconds for command in commands] for _ in range(2)]
        previous, serial, default = map(min, *rounds)
        times = (f"{seconds:.1f} s" for seconds in (previous, serial, default))
        yield (
            f"{label}, {steps:,} steps",
            *times,
            f"{previous / default:.2f}x",
            f"{serial / default:.2f}x",
        )


def measure_agents():
    yield "Agents", "Seconds", "Peak MB", "`critic.npz`, MB", "Run directory, MB"
    for count in (3, 30, 300):
        names = [f"a_{n}" for n in range(count)]
        env = "--env", f"pettingzoo:{ROOT / 'tests' / 'toy_envs.py'}", "--env-arg", f"names={names}"
        directory = Path(f"agents{count}")
        measurement = run_cli(*env, "--steps", 2000, "--out", directory, core_count=1)
        sizes = {file.name: file.stat().st_size / 1e6 for file in directory.iterdir()}
        file_sizes = (f"{size:.1f}" for size in (sizes["critic.npz"], sum(sizes.values())))
        yield count, f"{measurement.seconds:.1f}", f"{measurement.peak_megabytes:.0f}", *file_sizes


def measure_updates():
    results = run_in_peers_venv("peers.py")
    assert max(results["differences"]) < 1e-4, results
    peak = f"Our fraction of {results['peak_flops'] / 1e9:.0f} GFLOP/s"
    yield "Hidden, batch", "Ours, µs", "Its wide products", "JAX scan", "PyTorch eager", peak
    for size, times in results["times"].items():
        ours = times["ours"]
        peers = (
            f"{times[name] * 1e6:,.0f} ({times[name] / ours:.2f}x)" for name in ("jax", "torch")
        )
        fraction = times["flops"] / ours / results["peak_flops"]
        yield (
            size,
            f"{ours * 1e6:,.0f}",
            f"{times['products'] * 1e6:,.0f}",
            *peers,
            f"{fraction:.0%}",
        )


def format_time_to_score(result):
    if result["reached"]:
        return f"{result['seconds']:.1f}"
    return f"over {result['seconds']:.0f} (best score {result['best_score']:.2f})"


def measure_time_to_score(benchmark, peer):
    yield "", "Seconds for each seed", "Median", "Ratio"
    medians = []
    for label in ("Ours", peer):
        argv = "time_to_score.py", benchmark, label.lower(), PEER_TIMEOUT_SECONDS
        results = [run_in_peers_venv(*argv, seed) for seed in PEER_SEEDS]
        ranked = sorted(results, key=lambda result: (not result["reached"], result["seconds"]))
        middle = ranked[len(ranked) // 2]
        medians.append(middle["seconds"])
        prefix = "" if middle["reached"] else "over "
        ratio = f"{prefix}{medians[-1] / medians[0]:.1f}x" if label == peer else ""
        yield (
            label,
            ", ".join(map(format_time_to_score, results)),
            f"{prefix}{medians[-1]:.1f}",
            ratio,
        )


def measure_calls():
    """This section imports our code, so it runs last: a child's peak memory includes ours."""
    import numpy as np
    from fake_unity_player import write_build
    from threadpoolctl import threadpool_limits

    import tennis_sim
    from maddpg_np import Config, load_policy, train
    from maddpg_np.envs import open_env

    def measure_unity_step(protocol, **options):
        build = write_build(tempfile.mkdtemp(dir="."), protocol, **options)
        with open_env(Config(env=f"unity:{build}")) as env:
            env.reset(0)
            actions = np.zeros((env.num_envs, sum(a.action_size for a in env.agents)), np.float32)
            return f"{1e6 * measure_call(partial(env.step, actions), 200):,.1f}"

    os.sched_setaffinity(0, CORES[-1:])
    threadpool_limits(1)
    yield "Call", "µs"
    for label, settings in [
        ("the default actor", {}),
        ("`--hidden 1024 1024`", {"hidden": (1024, 1024)}),
    ]:
        policy = load_policy(train(Config(steps=100, **settings), quiet=True))
        seconds = measure_call(partial(policy, np.zeros((2, 24), np.float32)), 500)
        yield f"A loaded Tennis policy, {label}", f"{1e6 * seconds:,.1f}"
    for count in (1, 32, 256):
        courts = tennis_sim.Courts(range(count))
        courts.reset()
        actions = np.float32(np.random.default_rng(0).uniform(-1, 1, (count, 2, 2)))
        yield (
            f"`Courts.step`, courts: {count}",
            f"{1e6 * measure_call(partial(courts.step, actions), 1000):,.1f}",
        )
    env = tennis_sim.parallel_env()
    actions = dict.fromkeys(tennis_sim.AGENTS, np.float32([0.1, 1]))
    seconds = measure_call(lambda: (env.agents or env.reset(), env.step(actions)), 5000)
    yield "A step of `parallel_env()`", f"{1e6 * seconds:,.1f}"
    yield "A step of the fake Unity player, API-4", measure_unity_step("api_v4", simulator=True)
    for scene, count in product(["Ball", "Team"], [1, 12]):
        label = f"A step of the fake Unity player, Release, `{scene}`, areas: {count}"
        yield label, measure_unity_step("api_v1", scene=scene, area_count=count)


SECTIONS = {
    "tennis": measure_tennis,
    "commands": measure_commands,
    "workers": measure_workers,
    "agents": measure_agents,
    "updates": measure_updates,
    "agilerl": partial(measure_time_to_score, "tennis", "AgileRL"),
    "sbx": partial(measure_time_to_score, "lander", "SBX"),
    "calls": measure_calls,
}


def publish_section(name):
    """Replace the table that follows the section's marker in the page."""
    header, *rows = SECTIONS[name]()
    rows = [header, ["---"] * len(header), *rows]
    table = "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)
    print(table, flush=True)
    before, marker, after = PAGE.read_text("utf-8").partition(f"<!-- {name} -->\n")
    PAGE.write_text(before + marker + table + re.sub(r"\A(\|.*\n)*", "", after), "utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        fill_caches(run_cli)
        for section_name in sys.argv[1:] or SECTIONS:
            publish_section(section_name)
