"""The links, code blocks, exercises and settings table of the docs are correct."""

import re
import shlex
import shutil
import sys
from functools import partial

import numpy as np
import pytest
from conftest import (
    ROOT,
    TINY_SETTINGS,
    assert_runs_equal,
    get_error_line,
    read_code_blocks,
    run_cli,
    to_argv,
)

from maddpg_np import Config, evaluate, load_policy, train
from maddpg_np.config import SETTINGS
from maddpg_np.defaults import format_default
from maddpg_np.values import to_flag_name

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    for text, target, anchor in re.findall(r"\[([^]]*)\]\(([^):#]*)#?([^):]*)\)", prose):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            assert anchor in read_anchors(file)
        if file.suffix == ".py" and re.fullmatch(r"`[\w.]+`", text) and not text.endswith(".py`"):
            for name in text.strip("`").split("."):
                assert re.search(rf"(def|class) {name}\b", file.read_text("utf-8")), text


@pytest.mark.parametrize(
    ("page", "variable", "shape"),
    [("python.md", "actions", (2, 2)), ("simulator.md", "rewards", (8, 2))],
)
def test_first_example_runs(page, variable, shape, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(read_code_blocks(page, "python")[0], namespace := {})
    assert namespace[variable].shape == shape


def test_example_environment_is_learned(tmp_path):
    (tmp_path / "meet.py").write_text(read_code_blocks("pettingzoo.md", "python")[0])
    result = run_cli(*shlex.split(read_code_blocks("pettingzoo.md", "sh")[1])[2:], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert evaluate(next((tmp_path / "runs").iterdir()))["score"] > -3.5  # The no-op policy: -9.


def test_walkthrough_script_learns_without_the_runner():
    code = read_code_blocks("walkthrough.md", "python")[0]
    assert len(code.splitlines()) <= 20
    code += "import sys; print('maddpg_np.training' in sys.modules)"
    output = run_cli("-c", code, program=[sys.executable], cwd=ROOT).stdout
    *lines, imports_runner = output.splitlines()
    lengths = [float(line.split()[-1]) for line in lines]
    assert imports_runner == "False" and max(lengths) > 2 * lengths[0]


def test_critic_example_is_symmetric_in_tennis(tmp_path, monkeypatch):
    monkeypatch.chdir(train(Config(**TINY_SETTINGS), tmp_path).folder)
    exec(read_code_blocks("files.md", "python")[0], namespace := {})
    q_value = namespace["q_value"]
    obs = np.random.default_rng(0).normal(size=(2, 24))
    actions = load_policy(".")(obs)
    assert q_value(obs, actions) == pytest.approx(q_value(obs[::-1], actions[::-1], 1), rel=1e-4)
    assert q_value(obs, actions) != q_value(obs, -actions)


def test_notebook_runs_and_shows_its_outputs(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples" / "tennis.ipynb", as_version=4)
    setup = nbformat.v4.new_code_cell(f"import sys; sys.path.insert(0, {str(ROOT)!r})")
    notebook.cells = [setup, *(c for c in notebook.cells if not c.source.startswith("%pip"))]
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=200)
    outputs = str([cell.get("outputs") for cell in notebook.cells])
    for expected in ("data:image/png", "data:image/gif", "'image/png'", "<table>"):
        assert expected in outputs
    assert {"policy.npz", "critic.npz", "curve.png"} <= {f.name for f in tmp_path.glob("runs/*/*")}


def test_settings_table_matches_defaults():
    section = (ROOT / "docs" / "commands.md").read_text("utf-8").partition("## Settings")[2]
    rows = re.findall(r"(?m)^\| `(--[a-z-]+)` \| ([^|]*) \|", section.partition("\n### ")[0])
    assert dict(rows) == {to_flag_name(name): format_default(name) for name in SETTINGS}


def apply_exercise(number, directory, mistake=("", "")):
    """Apply an exercise's diff to a copy of the source, and return a function that runs the copy.

    `mistake` is a text in the diff and its replacement.
    """
    if run_cli("status", "--porcelain", "maddpg_np", program=["git"], cwd=ROOT).stdout:
        pytest.skip("the diffs apply to the committed source, which has local changes")
    for package in ("maddpg_np", "tennis_sim"):
        shutil.copytree(ROOT / package, directory / package)
    diff = read_code_blocks("walkthrough.md", "diff")[number - 1]
    assert mistake[0] in diff
    for hunk in re.split(r"(?m)^--- ", diff.replace(*mistake))[1:]:
        name, *lines = hunk.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if line[0] != "+")
        new = "".join(line[1:] for line in lines if line[0] != "-")
        file = directory / name.strip()
        assert file.read_text().count(old) == 1
        file.write_text(file.read_text().replace(old, new))
    program = [sys.executable, shutil.copy(ROOT / "run.py", directory)]
    return partial(run_cli, program=program, cwd=directory)


def test_tanh_exercise_breaks_only_the_actor(tmp_path):
    result = apply_exercise(1, tmp_path)("gradcheck", "--variant", "improved")
    assert get_error_line(result).count("actor.layers") == 6 and "critic" not in result.stdout


@pytest.mark.parametrize("number", [2, 3], ids=["Huber loss", "MATD3"])
def test_exercise_passes_gradcheck_and_resumes_exactly(tmp_path, number):
    run = apply_exercise(number, tmp_path)
    assert run("gradcheck", "--variant", "improved").returncode == 0
    settings = TINY_SETTINGS | {"eval_every": 400, "lr_decay": False, "courts": 8}
    settings |= {"huber": 0.5} if number == 2 else {}
    assert run(*to_argv(**settings, out="whole")).returncode == 0
    assert run(*to_argv(**settings | {"steps": 800}, out="resumed")).returncode == 0
    assert run("resume", "resumed", "--steps", 1600).returncode == 0
    assert_runs_equal(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.parametrize(
    ("number", "mistake", "cause"),
    [
        (2, ("(2 * self.clipped_error", "(2 * self.td_error"), r"wrong for critic\.trunk.*--huber"),
        (3, ("2 * self.twin_error", "2 * self.td_error"), r"wrong for twin\.trunk\.0\.w"),
        (3, ("critic_loss += ", ""), r"twin\.action_input\.w.*: optimized, but with no effect"),
        (3, ('"twin_adam": ', "# "), r"changes learners\.0\.twin_optimizer\."),
    ],
)
def test_gradcheck_detects_mistake_in_exercise(tmp_path, number, mistake, cause):
    result = apply_exercise(number, tmp_path, mistake)("gradcheck", "--variant", "improved")
    assert re.search(cause, get_error_line(result))


def test_critic_exercise_adds_a_variant(tmp_path):
    run = apply_exercise(4, tmp_path)
    result = run("gradcheck")
    assert result.returncode == 0 and "joint_obs" in result.stdout
    assert "| joint_obs " in run("compare", *to_argv(**TINY_SETTINGS, seeds=1)).stdout
