"""The `evaluate` and `watch` commands."""

import json
import shutil
from importlib.util import find_spec

import numpy as np
import pytest
from conftest import ROOT, SHARED, make_patched_cli, needs_shared, run_cli
from PIL import Image

from maddpg_np import MaddpgError, evaluate, watch
from maddpg_np.arguments import parse_arguments
from maddpg_np.cli import run_command
from maddpg_np.storage.tables import read_csv

RUN = ROOT / "tests" / "data" / "format1"


def test_evaluate_prints_text_or_json(capsys):
    argv = ["evaluate", str(RUN), "--episodes", "7"]
    run_command(*parse_arguments([*argv, "--json"]))
    result = json.loads(capsys.readouterr().out)
    assert result == evaluate(RUN / "policy.npz", 7) and result["episodes"] == 7
    run_command(*parse_arguments(argv))
    text = capsys.readouterr().out
    for name in ("score", "rally_score", "length"):
        assert f"{result[name]:.3f} (standard error {result[name + '_se']:.3f})" in text


@needs_shared
@pytest.mark.parametrize("name", ["hanzunye", "wytyang00", "ramanpreet9"])
def test_evaluate_matches_reference_score_of_unity_actors(name):
    directory = SHARED / "tennis" / "policies"
    [expected] = [
        p["reference"]
        for p in json.loads((directory / "index.json").read_text())["policies"]
        if p["name"] == name
    ]
    result = evaluate(directory / f"{name}.npz")
    assert abs(result["score"] - expected["mean"]) < 3 * np.hypot(
        result["score_se"], expected["se"]
    )
    assert result["score_se"] == pytest.approx(expected["se"], rel=0.6)


def test_watch_gif_has_requested_duration(tmp_path):
    with Image.open(watch(RUN, tmp_path / "new" / "rally.gif", seconds=2)) as gif:
        assert gif.n_frames * gif.info["duration"] == 2000


def test_watch_without_display_writes_gif_under_unused_name(tmp_path):
    (tmp_path / "rally.gif").write_text("existing")
    result = run_cli("watch", RUN, "--seconds", 0.4, cwd=tmp_path, env={"MPLBACKEND": "agg"})
    assert (
        result.stdout == "Wrote rally-2.gif\n"
        and Image.open(tmp_path / "rally-2.gif").n_frames == 10
    )
    assert (tmp_path / "rally.gif").read_text() == "existing"


@pytest.mark.skipif(
    not (shutil.which("xvfb-run") and find_spec("_tkinter")), reason="needs Xvfb and Tk"
)
def test_watch_with_display_animates_and_writes_no_file(tmp_path):
    spy = """
from matplotlib.backends.backend_tkagg import FigureCanvasTkAgg as Canvas
draw = Canvas.draw
def spy(canvas):
    draw(canvas)
    print(canvas.get_tk_widget().winfo_viewable(), hash(bytes(canvas.buffer_rgba())))
Canvas.draw = spy"""
    no_reset = "-screen 0 1280x800x24 -noreset"  # A reset rejects clients briefly.
    program = ["xvfb-run", "-a", "-s", no_reset, *make_patched_cli(spy)]
    result = run_cli("watch", RUN, "--seconds", 2, program=program, cwd=tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (0, [])
    assert len({line for line in result.stdout.splitlines() if line.startswith("1 ")}) >= 3


def test_watch_never_overwrites_a_file(tmp_path):
    (tmp_path / "existing.gif").write_text("existing")
    with pytest.raises(MaddpgError, match=r"existing\.gif exists"):
        watch(RUN, tmp_path / "existing.gif")
    assert (tmp_path / "existing.gif").read_text() == "existing"


def test_evaluate_prints_no_traceback_on_closed_stdout(start):
    process = start("evaluate", RUN, "--episodes", 2)
    process.stdout.close()
    assert process.stderr.read() == ""


def test_evaluate_writes_episodes_and_curve(tmp_path, render_figures):
    result = evaluate(RUN, 120, out=tmp_path)
    table = read_csv(tmp_path / "episodes.csv")
    assert table["episode"].tolist() == list(range(1, 121))
    assert table["score"].mean() == pytest.approx(result["score"])
    assert Image.open(tmp_path / "curve.png").width > 500
    with pytest.raises(MaddpgError, match="is in use"):
        evaluate(RUN, 2, out=tmp_path)


@pytest.mark.parametrize(
    "command_line",
    ["evaluate --episodes 0", "watch --out x.npz", "watch --seconds 1e9", "watch --seconds nan"],
)
def test_invalid_option_is_rejected(tmp_path, monkeypatch, command_line):
    name, option, value = command_line.split()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MaddpgError, match=option):
        run_command(*parse_arguments([name, str(RUN), option, value]))
