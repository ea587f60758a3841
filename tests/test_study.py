"""The statistics on data with known results, and `compare` in processes and on a Dask cluster."""

import json
import math
import os
import re
import shlex
import shutil
import signal
import sys
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import psutil
import pytest
from conftest import (
    ROOT,
    TINY_SETTINGS,
    TOY_ENVS,
    assert_runs_equal,
    count_rows,
    posix_only,
    to_argv,
    wait_until,
)

from maddpg_np import Config, MaddpgError, compare, train
from maddpg_np.arguments import parse_arguments
from maddpg_np.cli import run_command
from maddpg_np.envs.scoring import COURSE_SCORE, MEAN_RETURN
from maddpg_np.storage.files import read_json
from maddpg_np.study import workers
from maddpg_np.study.metrics import POLICY_SCORE, select_metrics
from maddpg_np.study.statistics import (
    estimate_median,
    estimate_proportion,
    estimate_proportion_difference,
    estimate_shift,
    get_mann_whitney_rank,
)
from maddpg_np.study.table import format_comparison, format_significant_differences

SETTINGS = TINY_SETTINGS | {"steps": 6000, "eval_every": 2000, "courts": 8, "seed": 5}
TOY_SETTINGS = TINY_SETTINGS | {"steps": 400, "courts": 4}
DATA = ROOT / "tests" / "data"


def test_median_interval_matches_sign_test():
    assert estimate_median(range(1, 11)) == (5.5, 2, 9)
    assert estimate_median(range(1, 31)) == (15.5, 10, 21)
    assert estimate_median([1, 2, 3]) == (2, -math.inf, math.inf)


def test_infinite_values_rank_last_and_tie():
    assert estimate_median([1, 2, 3, 4] + [math.inf] * 6) == (math.inf, 2, math.inf)
    assert estimate_shift([math.inf] * 6, [math.inf] * 6) == (0, 0, 0)
    assert estimate_shift([math.inf] * 6, range(6)).low == math.inf


def test_proportion_intervals_match_newcombe_examples():
    estimate = estimate_proportion([1] * 81 + [0] * 182)
    assert estimate[1:] == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert estimate_proportion([0] * 20)[1:] == pytest.approx((0, 0.1611), abs=1e-4)
    difference = estimate_proportion_difference([1] * 56 + [0] * 14, [1] * 48 + [0] * 32)
    assert difference == pytest.approx((0.2, 0.0524, 0.3339), abs=1e-4)


def test_shift_interval_has_95_percent_coverage():
    samples = np.random.default_rng(0).exponential(size=(2000, 2, 10))
    estimates = [estimate_shift((a + 3).tolist(), b.tolist()) for a, b in samples]
    assert 0.94 < np.mean([low < 3 < high for _, low, high in estimates]) < 0.975


def test_mann_whitney_rank_matches_published_critical_values():
    critical_values = {(6, 6, 0.05): 5, (10, 10, 0.05): 23, (8, 12, 0.01): 15, (20, 20, 0.05): 127}
    for arguments, critical_value in critical_values.items():
        assert get_mann_whitney_rank(*arguments) == critical_value + 1
    assert get_mann_whitney_rank(3, 3, 0.05) == 0


def test_verdict_distinguishes_too_few_seeds_from_no_difference():
    def make_arm(score):
        keys = ["best_score", "last_score", "policy_score"]
        return [dict.fromkeys(keys, score + seed) for seed in range(6)]

    text = format_comparison({"a": make_arm(0), "b": make_arm(9)}, MEAN_RETURN)
    assert text.split("\n\n")[:2] == [
        "Median score of the saved policies: b 11.50, a 2.50.",
        "Significant differences in policy score: b is above a.",
    ]
    text = format_comparison({f"arm {n}": make_arm(9 * n) for n in range(30)}, MEAN_RETURN)
    assert "too few seeds to test" in text
    assert "none" not in text


def make_random_summaries(rng, seed_count):
    return [
        {
            "solved_episode": int(rng.integers(400, 900)) if rng.random() < 0.8 else None,
            "article_episode": 700 if rng.random() < 0.5 else None,
            "best_rally_score": rng.normal(3, 0.5),
            "last_rally_score": rng.normal(),
            "policy_score": rng.random(),
            "last_score": 0,
            "collapsed": rng.random() < 0.3,
        }
        for _ in range(seed_count)
    ]


@pytest.mark.parametrize("seed_count", [6, 10, 30])
def test_false_positive_rate_of_each_metric_family_is_at_most_5_percent(seed_count):
    rng = np.random.default_rng(0)
    pairs = list(combinations("abc", 2))
    trial_count = 600
    false_positives = []
    for _ in range(trial_count):
        arms = {name: make_random_summaries(rng, seed_count) for name in "abc"}
        families = [POLICY_SCORE], *select_metrics(arms, COURSE_SCORE)
        verdicts = [format_significant_differences(arms, pairs, metrics) for metrics in families]
        false_positives.append([" is above " in verdict for verdict in verdicts])
    standard_error = math.sqrt(0.05 * 0.95 / trial_count)
    assert np.mean(false_positives, axis=0).max() <= 0.05 + 3 * standard_error


def test_verdict_names_a_true_difference():
    runs = make_random_summaries(np.random.default_rng(0), 30)
    better = [run | {"best_rally_score": run["best_rally_score"] + 1} for run in runs]
    text = format_comparison({"a": runs, "b": runs[::-1], "c": better}, COURSE_SCORE)
    pairs = re.findall(r'(\w) is above (\w) in "best rally mean"', text)
    assert sorted(pairs) == [("c", "a"), ("c", "b")]
    assert text.count(" is above ") == 2


def test_verdict_reports_stability_before_the_tables():
    runs = make_random_summaries(np.random.default_rng(0), 20)
    stable = {"collapsed": False, "article_episode": 900, "last_rally_score": 5.0}
    unstable = {"collapsed": True, "article_episode": None, "last_rally_score": 1.0}
    arms = {"a": [run | stable for run in runs], "b": [run | unstable for run in runs]}
    verdict = format_comparison(arms, COURSE_SCORE).partition("|")[0]
    assert "- a: 20 of 20 reached 4.4, 0 of 20 collapsed, median last rally mean 5.00" in verdict
    assert "- b: 0 of 20 reached 4.4, 20 of 20 collapsed, median last rally mean 1.00" in verdict
    assert 'in stability: a is above b in "reached 4.4"; b is above a in "collapsed"' in verdict


def test_table_counts_solved_runs_when_half_of_the_seeds_solved():
    runs = make_random_summaries(np.random.default_rng(0), 10)
    for seed, run in enumerate(runs):
        run["solved_episode"] = 500 + seed if seed < 5 else None
    text = format_comparison({"a": runs}, COURSE_SCORE)
    header, _, row = (re.split(r" *\| *", line) for line in re.findall(r"\|.*", text)[:3])
    assert row[header.index("solved")] == "5 of 10 (24% to 76%)"
    assert "never" not in text


def test_table_omits_intervals_for_few_seeds():
    rng = np.random.default_rng(0)
    text = format_comparison({name: make_random_summaries(rng, 3) for name in "ab"}, COURSE_SCORE)
    assert "inf" not in text
    assert "(" not in text
    assert "too few seeds to test" in text


@pytest.mark.parametrize("other_ending", ["cap", "length"])
def test_early_stopped_runs_are_compared_by_cost_of_target(other_ending):
    run = {"target": 2.6, "ending": other_ending, "episodes": 500, "updates": 5, "last_score": 2}
    stopped = [run | {"ending": "target", "updates": 10 + seed} for seed in range(12)]
    text = format_comparison({"a": stopped, "b": [run] * 12}, COURSE_SCORE)
    assert 'a is above b in "reached the target"' in text
    assert 'b is above a in "updates to the target"' in text
    assert "last rally mean" not in text


@pytest.mark.parametrize("competitive", [False, True])
def test_verdict_notes_competitive_runs(competitive):
    run = {"policy_score": 0, "last_score": None, "competitive": competitive}
    assert ("The agents compete" in format_comparison({"a": [run]}, MEAN_RETURN)) == competitive


def test_default_job_count_is_limited_by_cores_and_memory(monkeypatch):
    monkeypatch.setattr("loky.cpu_count", lambda: 16)
    monkeypatch.setattr(workers, "get_memory_limit", lambda: 700)
    assert [workers.get_default_job_count(size) for size in (1, 300, 900)] == [16, 2, 1]


def run_jobs_in_process(runs, job_count, on_job_done):
    errors = {run: workers.train_or_resume(config, run) for run, config in runs.items()}
    return {run: message for run, message in errors.items() if message}


@pytest.fixture
def in_process(monkeypatch):
    """Train a study's runs in this process, where the test is not about worker processes."""
    monkeypatch.setattr("maddpg_np.study.compare.run_local_jobs", run_jobs_in_process)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """An uninterrupted study that was trained in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("maddpg_np.study.compare.run_local_jobs", run_jobs_in_process)
        return compare(Config(**SETTINGS), 2, tmp_path_factory.mktemp("reference"))


def run_compare_command(*argv):
    run_command(*parse_arguments(["compare", *map(str, argv)]))


def assert_studies_equal(directory, expected):
    assert (directory / "results.md").read_text() == expected.table
    runs = [run for run in expected.folder.iterdir() if run.is_dir()]
    assert len(runs) == 6
    for run in runs:
        assert_runs_equal(directory / run.name, run)


def test_study_run_equals_standalone_run(tmp_path, reference):
    standalone = train(Config(**SETTINGS | {"variant": "maddpg", "seed": 6}), tmp_path)
    assert_runs_equal(standalone.folder, reference.folder / "maddpg-seed6")
    summary = reference.summaries["maddpg"][1]
    assert all(
        summary[key] == standalone.summary[key] for key in {*standalone.summary} - {"seconds"}
    )
    assert (reference.folder / "curves.png").exists()
    assert not list(reference.folder.rglob("checkpoint*"))


def test_study_rejects_changed_settings_and_nonempty_directory(reference):
    with pytest.raises(MaddpgError, match=r"other settings: --gamma was auto, not 0\.5"):
        compare(Config(**SETTINGS, gamma=0.5), 2, reference.folder)
    with pytest.raises(MaddpgError, match=r"--out \S*ddpg-seed5 "):
        compare(Config(**SETTINGS), 2, reference.folder / "ddpg-seed5")


def test_study_rejects_stored_run_with_other_settings(tmp_path, reference):
    directory = shutil.copytree(reference.folder, tmp_path / "study")
    shutil.copy(directory / "maddpg-seed5" / "config.json", directory / "ddpg-seed5")
    with pytest.raises(MaddpgError, match="ddpg-seed5 was created with other settings: --variant"):
        compare(Config(**SETTINGS), 2, directory)


def test_vary_trains_a_grid_of_settings(tmp_path, capsys, in_process):
    settings = {name: value for name, value in TINY_SETTINGS.items() if name != "hidden"}
    argv = to_argv(**settings, seeds=1, variant="ddpg", jobs=1, out=tmp_path / "grid")
    run_compare_command(*argv, "--vary", "n-step=1,4", "--vary", "hidden=6 5,7 5")
    output = capsys.readouterr().out
    assert "| n-step=4 hidden=7 5 " in output
    assert "in --hidden, --n-step." in output
    assert output.endswith(f"results.md and curves.png are in {tmp_path / 'grid'}\n")
    train(Config(**settings, variant="ddpg", n_step=1, hidden=(7, 5)), tmp_path / "standalone")
    assert_runs_equal(tmp_path / "standalone", tmp_path / "grid" / "n-step=1_hidden=7_5-seed0")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--vary n-step=1,0", "--n-step must be"),
        ("--vary n-step=1,many", "--n-step must be"),
        ("--vary random-steps=500,2,000", "ambiguous"),
        ("--vary colour=red,blue", "SETTING=A,B"),
        ("--vary seed=1,2", "--vary must be .*seed"),
        ("--vary tau=0.1,0.1", "twice"),
        ("--vary tau=0.1,0.2 --tau 0.3", "twice"),
        ("--variant ddpg", "--vary"),
        ("--jobs 0", "--jobs must be"),
        ("nowhere", "not a run or study directory"),
        ("nowhere --seeds 3", "takes no --seeds"),
    ],
)
def test_invalid_arguments_are_rejected_before_writing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MaddpgError, match=message):
        run_compare_command(*arguments.split())
    assert not os.listdir(tmp_path)


def test_worker_trains_local_env_factory_and_table_has_agent_returns(tmp_path):
    from toy_envs import parallel_env

    config = Config(**TOY_SETTINGS, env=lambda: parallel_env(length=4))
    assert "return of a" in compare({"one": config}, 1, tmp_path).table


def test_arm_names_stay_plain_text_and_inside_the_study_directory(tmp_path, in_process):
    names = "_x", "*b* [l](u) <i>", "../up $x^$", "a|b"
    arms = {name: Config(**TINY_SETTINGS, n_step=n) for n, name in enumerate(names, 1)}
    study = compare(arms, 1, tmp_path / "study")
    assert tuple(study.summaries) == names
    assert os.listdir(tmp_path) == ["study"]
    for escaped in (r"\_x", r"\*b\* \[l\](u) \<i\>", r"../up \$x^\$", r"a\|b"):
        assert f"| {escaped} " in study.table
    assert "n/a" not in study.table  # Metrics that need 100 episodes are omitted.


def test_further_seeds_join_the_report_whatever_their_workers(tmp_path, in_process):
    compare({"one": Config(**TINY_SETTINGS, seed=0)}, 1, tmp_path)
    study = compare({"one": Config(**TINY_SETTINGS, seed=7, workers=1)}, 1, tmp_path)
    assert len(study.summaries["one"]) == 2
    assert "seeds 0 to 7" in study.table
    assert "--workers" not in study.table
    assert read_json(tmp_path / "one-seed0" / "config.json")["workers"] == 0  # It was "auto".
    assert read_json(tmp_path / "one-seed7" / "config.json")["workers"] == 1


def test_report_names_workers_if_varied(tmp_path, capsys, in_process):
    run_compare_command(*to_argv(**TINY_SETTINGS, seeds=1, out=tmp_path), "--vary", "workers=0,1")
    assert "The arms differ in --workers." in capsys.readouterr().out


def test_init_is_validated_for_every_arm_before_any_run(tmp_path, reference, in_process):
    config = Config(**TINY_SETTINGS, init=reference.folder / "improved-seed5")
    with pytest.raises(MaddpgError, match="--variant was improved, not ddpg"):
        compare(config, 1, tmp_path / "study")
    assert not os.listdir(tmp_path)
    arms = {str(n): replace(config, n_step=n) for n in (1, 2)}
    assert all(run for [run] in compare(arms, 1, tmp_path / "study").summaries.values())


def test_report_on_existing_directories(tmp_path, reference):
    assert compare([reference.folder], out=tmp_path / "same").table == reference.table
    variants = "ddpg", "improved"
    runs = [reference.folder / f"{variant}-seed{seed}" for variant in variants for seed in (6, 5)]
    study = compare(runs, out=tmp_path / "subset")
    assert study.summaries == {variant: reference.summaries[variant] for variant in variants}
    copy = shutil.copytree(reference.folder, tmp_path / "copy")
    assert len(compare([reference.folder, copy], out=tmp_path / "both").summaries) == 6
    repeated = compare([runs[0], copy / runs[0].name], out=tmp_path / "repeated")
    assert list(repeated.summaries) == [str(runs[0]), str(copy / runs[0].name)]
    with pytest.raises(MaddpgError, match="different environments cannot be compared"):
        compare([runs[0], DATA / "format2-shared"], out=tmp_path / "rejected")
    assert not (tmp_path / "rejected").exists()


def test_report_on_runs_of_formats_1_to_4(tmp_path):
    runs = [DATA / f"format{version}" for version in (1, 2, 3, 4)]
    summaries = compare(runs, out=tmp_path).summaries
    assert sorted(run["format"] for arm in summaries.values() for run in arm) == [1, 2, 3, 4]


def test_format_4_study_gives_a_report_and_takes_no_more_runs(tmp_path):
    study = tmp_path / "study"
    run = shutil.copytree(DATA / "format4", study / "one-seed0")
    arm = {"settings": read_json(run / "config.json"), "task_code": ""}
    (study / "study.json").write_text(json.dumps({"format": 4, "arms": {"one": arm}}))
    assert compare(study, out=tmp_path / "report").summaries["one"][0]["format"] == 4
    with pytest.raises(MaddpgError, match="takes no more runs"):
        compare({"one": Config(**TINY_SETTINGS)}, 2, study)


def test_study_rejects_edited_env_source(tmp_path, in_process):
    source = Path(shutil.copy(ROOT / "tests" / "toy_envs.py", tmp_path / "edited_env.py"))
    arms = {"one": Config(**TOY_SETTINGS, env=f"pettingzoo:{source}")}
    compare(arms, 1, tmp_path / "study")
    source.write_text(source.read_text().replace("- 0.3", "- 0.55"))
    with pytest.raises(MaddpgError, match="code changed"):
        compare(arms, 2, tmp_path / "study")


def test_failed_runs_are_listed_in_the_report(tmp_path):
    config = Config(**TOY_SETTINGS, env=TOY_ENVS, env_args={"fault": "raise", "fault_step": 5})
    with pytest.raises(MaddpgError, match="3 of 3 runs failed"):
        compare(config, 1, tmp_path, jobs=1)
    assert "- maddpg-seed0: FileNotFoundError: " in (tmp_path / "results.md").read_text()


@posix_only
def test_killed_worker_fails_only_its_own_run(tmp_path, start, reference, in_process):
    argv = to_argv(**SETTINGS, seeds=2, jobs=2, out=tmp_path)
    process = start("compare", *argv)
    run = tmp_path / "ddpg-seed5"
    wait_until((run / "checkpoint.npz").exists)
    for child in psutil.Process(process.pid).children():
        if any(str(run) in file.path for file in child.open_files()):
            child.kill()
    process.communicate(timeout=200)
    assert process.returncode == 1
    assert len(list(tmp_path.glob("*/summary.json"))) == 5
    assert re.search("ddpg-seed5.*killed", (tmp_path / "results.md").read_text())
    run_compare_command(*argv)
    assert_studies_equal(tmp_path, reference)


@posix_only
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_interrupted_study_resumes(tmp_path, start, reference, in_process, signal_name):
    process = start("compare", *to_argv(**SETTINGS, seeds=2, jobs=2, out=tmp_path))
    wait_until(lambda: count_rows(tmp_path / "improved-seed5" / "diagnostics.csv"))
    send_signal = os.killpg if signal_name == "SIGINT" else os.kill  # Ctrl-C reaches the group.
    send_signal(process.pid, getattr(signal, signal_name))
    output, _ = process.communicate(timeout=60)  # The pipes close when every worker has exited.
    assert process.returncode
    assert not (tmp_path / "results.md").exists()
    assert list(tmp_path.glob("*/checkpoint.npz"))
    mtimes = {file: file.stat().st_mtime_ns for file in tmp_path.glob("*/summary.json")}
    assert mtimes
    command = process.args if signal_name == "SIGKILL" else shlex.split(output.splitlines()[-1])
    assert command[1:] == process.args[1:]
    run_command(*parse_arguments(command[2:]))
    assert mtimes == {file: file.stat().st_mtime_ns for file in mtimes}
    assert not list(tmp_path.glob("*/checkpoint.npz"))
    assert_studies_equal(tmp_path, reference)


def test_invalid_scheduler_address_is_rejected(tmp_path):
    with pytest.raises(MaddpgError, match="is not a valid address"):
        compare({"one": Config()}, out=tmp_path, scheduler="x://y")


def start_scheduler(start, directory, setup_code=""):
    """Start a loopback Dask scheduler that cannot import maddpg_np; return (process, address)."""
    code = f"import sys, distributed; sys.modules['maddpg_np'] = None\n{setup_code}\n"
    code += "from distributed.cli.dask_scheduler import main; main()"
    file = directory / "scheduler.json"
    argv = ["--host", "127.0.0.1", "--port", 0, "--scheduler-file", file, "--no-dashboard"]
    argv += ["--dashboard-address", "127.0.0.1:0"]
    process = start(*argv, program=[sys.executable, "-c", code], stdout=None, stderr=None)
    wait_until(lambda: file.exists() and file.read_text().endswith("}"))
    return process, json.loads(file.read_text())["address"]


def start_dask_worker(start, address, directory):
    directory.mkdir()
    program = [sys.executable, "-m", "distributed.cli.dask_worker", address]
    argv = ["--host", "127.0.0.1", "--nthreads", 1, "--no-nanny", "--no-dashboard"]
    argv += ["--dashboard-address", "127.0.0.1:0"]
    env = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(directory)}
    return start(*argv, program=program, cwd=directory, env=env, stdout=None, stderr=None)


@posix_only
def test_cluster_survives_killed_worker_and_reports_killed_scheduler(tmp_path, start, reference):
    scheduler, address = start_scheduler(start, tmp_path)
    worker_directories = tmp_path / "first", tmp_path / "second"
    first_worker, _ = (start_dask_worker(start, address, path) for path in worker_directories)
    argv = to_argv(**SETTINGS, out="study", scheduler=address)
    process = start("compare", *argv, "--seeds", 2, cwd=tmp_path)
    wait_until(lambda: list(tmp_path.glob("first/*/episodes.csv")))
    first_worker.kill()
    assert process.wait(200) == 0, process.stderr.read()
    assert not any((path / "study").exists() for path in worker_directories)
    assert_studies_equal(tmp_path / "study", reference)

    process = start("compare", *argv, "--seeds", 10, cwd=tmp_path)
    wait_until(lambda: list(tmp_path.glob("second/*/episodes.csv")))
    scheduler.kill()
    [line] = process.communicate(timeout=100)[1].splitlines()
    assert f"the connection to --scheduler {address} was lost" in line


@posix_only
def test_old_scheduler_version_is_reported(tmp_path, start):
    # In Dask 2024.8, Scheduler.identity takes no argument.
    setup_code = "distributed.Scheduler.identity = lambda self: {'address': self.address}"
    _, address = start_scheduler(start, tmp_path, setup_code)
    process = start("compare", *to_argv(**SETTINGS, out=tmp_path / "study", scheduler=address))
    [line] = process.communicate(timeout=100)[1].splitlines()
    assert "Dask versions differ" in line
    assert process.returncode
