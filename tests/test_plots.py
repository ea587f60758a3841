"""The content of curve.png, diagnostics.png and a study's curves.png."""

import sys

import numpy as np
import pytest
from conftest import ROOT, TINY_SETTINGS, TOY_ENVS, run_cli
from matplotlib.text import Text
from PIL import Image

from maddpg_np import Config, train
from maddpg_np.envs.base import MAX_EPISODE_STEPS
from maddpg_np.envs.scoring import COURSE_SCORE, MEAN_RETURN
from maddpg_np.evaluation import plots
from maddpg_np.study.figure import MAX_ARM_PANELS, StudyFigure, compute_median_curve

RALLY_DEFINITION = "the sum over steps of the larger of the two agents' rewards"
BASELINES = {"random_score": -1.25, "idle_score": -0.27}


@pytest.fixture
def figures(monkeypatch):
    """Collect the saved figures by file name."""
    saved = {}
    save_figure = plots.save_figure

    def record_figure(figure, path):
        save_figure(figure, path)
        saved[path.name] = figure

    monkeypatch.setattr(plots, "save_figure", record_figure)
    monkeypatch.setattr("maddpg_np.study.figure.save_figure", record_figure)
    return saved


def get_text(artist):
    return "\n".join(text.get_text() for text in artist.findobj(Text))


def get_line(axes, label):
    [line] = [line for line in axes.lines if line.get_label().strip() == label]
    return line


def make_episodes(count, length=10, **columns):
    """Return an episode table. By default, the score of episode i is i."""
    episode = np.arange(1.0, count + 1)
    table = {"episode": episode, "steps": length * episode, "length": np.full(count, length)}
    return table | {"score": episode, "return_a": episode} | columns


def make_tennis_episodes(count):
    return make_episodes(count, rally_score=2 * np.arange(1.0, count + 1))


def make_evaluations(*steps):
    columns = ["steps", "eval_score", "mean_q", "earned", "critic_loss", "saturated"]
    return dict.fromkeys(columns, np.array(steps, float))


def test_tennis_curve_has_a_labeled_panel_per_score(tmp_path, figures):
    config = Config(variant="improved")
    summary = {"solved_episode": 150}
    episodes = make_tennis_episodes(300)
    plots.plot_run(tmp_path, config, "in the simulator", episodes, make_evaluations(1000), summary)
    score_axes, rally_axes = figures["curve.png"].axes
    assert get_line(score_axes, "mean of 100 episodes").get_ydata()[0] == 50.5
    assert get_line(score_axes, "deterministic evaluation").get_xydata().tolist() == [[100, 1000]]
    assert "solved at episode 150" in get_text(score_axes)
    assert get_line(rally_axes, "mean of 100 episodes").get_ydata()[0] == 101
    assert get_line(rally_axes, "the article: 4.4").get_ydata()[0] == 4.4
    assert rally_axes.get_ylabel() == "rally score"
    assert RALLY_DEFINITION in rally_axes.get_title()
    assert "in the simulator" in get_text(figures["curve.png"])


def test_curve_of_initialized_run_names_its_source_and_omits_solved_episode(tmp_path, figures):
    summary = {"solved_episode": 100, "updates": 7}
    episodes = make_tennis_episodes(104)
    plots.plot_run(tmp_path, Config(init="first"), "", episodes, make_evaluations(0), summary)
    assert "solved at" not in get_text(figures["curve.png"])
    assert "Initialized from first" in get_text(figures["curve.png"])


def test_run_without_episodes_is_plotted(tmp_path, render_figures):
    plots.plot_run(tmp_path, Config(), "", make_tennis_episodes(0), make_evaluations(0), {})
    for name in ("curve.png", "diagnostics.png"):
        with Image.open(tmp_path / name) as image:
            assert image.width > 500


def test_curve_of_a_run_shows_its_baselines(tmp_path, figures):
    summary = train(Config(**TINY_SETTINGS, env=TOY_ENVS, courts=4), tmp_path).summary
    assert "no-op policy: -0.27" in get_text(figures["curve.png"])
    assert f"random policy: {summary['random_score']:.2f}" in get_text(figures["curve.png"])


def test_truncated_episode_scores_are_not_labeled_as_returns(tmp_path, figures):
    plots.plot_learning_curve(tmp_path / "whole", make_episodes(5), "", {})
    plots.plot_learning_curve(tmp_path / "truncated", make_episodes(5, MAX_EPISODE_STEPS), "", {})
    assert "return" in get_text(figures["whole"])
    assert "return" not in get_text(figures["truncated"])


def test_agent_names_are_plain_text_in_the_legend(tmp_path, figures, render_figures):
    returns = {"return__b": np.zeros(5), "return_$x^$": np.ones(5), "return_c": np.ones(5)}
    plots.plot_learning_curve(tmp_path / "curve.png", make_episodes(5, **returns), "$y^$", {})
    legend = get_text(figures["curve.png"].axes[0].get_legend())
    assert {"_b", "$x^$ and 1 more"} <= set(legend.splitlines())


def test_importing_plots_does_not_import_numba():
    code = "import sys, maddpg_np.evaluation.plots; print('numba' in sys.modules)"
    assert run_cli(program=[sys.executable, "-c", code], cwd=ROOT).stdout == "False\n"


def test_study_figure_has_a_panel_per_arm_with_every_seed(tmp_path, figures):
    stable = {"policy_score": 2, "article_episode": 150, "collapsed": False}
    collapsed = {"policy_score": 1, "article_episode": None, "collapsed": True}
    summaries = {"ddpg": [stable] * 3, "maddpg": [stable, collapsed, {}], "improved": [stable] * 3}
    short, long = make_tennis_episodes(300), make_tennis_episodes(9000)
    tables = {"ddpg": [short] * 3, "maddpg": [short, short, {}], "improved": [short, short, long]}
    StudyFigure(tables, summaries, COURSE_SCORE).save(tmp_path / "curves.png", "title")
    ddpg, maddpg, improved, medians, _ = figures["curves.png"].axes
    assert ddpg.get_title() == "ddpg\n3 of 3 reached 4.4, 0 of 3 collapsed"
    assert maddpg.get_title().startswith("maddpg\n1 of 3 reached 4.4, 2 of 3 collapsed\n1 failed")
    assert [line.get_xydata()[0].tolist() for line in ddpg.lines[:-1]] == [[100, 101]] * 3
    assert [line.get_color() for line in maddpg.lines[:-1]] == ["C1", "black"]
    assert get_line(improved, "the article: 4.4").get_ydata()[0] == 4.4
    assert improved.get_xlim()[1] < 1000
    assert improved.get_xlabel() == "episode (runs that continue past the axis: 1)"
    assert set(tables) <= set(get_text(medians.get_legend()).splitlines())
    assert RALLY_DEFINITION in get_text(figures["curves.png"])


def test_large_study_figure_has_only_medians_and_policies(tmp_path, figures):
    names = [str(index) for index in range(MAX_ARM_PANELS + 1)]
    tables = {name: [make_episodes(9)] for name in names}
    summaries = {name: [{"policy_score": 0}] for name in names}
    StudyFigure(tables, summaries, MEAN_RETURN).save(tmp_path / "curves.png", "title")
    medians, _ = figures["curves.png"].axes
    assert len(medians.get_legend().get_texts()) == len(names)


def test_arm_names_are_plain_text_in_study_figure(tmp_path, figures, render_figures):
    names = "_x", "*b* [l](u) <i>", "../up $x^$", "a|b"
    tables = {name: [make_episodes(9)] for name in names}
    summaries = {name: [{"policy_score": 0} | BASELINES] for name in names}
    StudyFigure(tables, summaries, MEAN_RETURN).save(tmp_path / "curves.png", "$y^$")
    *panels, medians, _ = figures["curves.png"].axes
    assert tuple(axes.get_title() for axes in panels) == names
    assert {*names, "random policy: -1.25"} <= set(get_text(medians.get_legend()).splitlines())


def test_median_curve_stops_when_half_of_the_runs_have_ended_and_is_not_padded():
    curves = [(np.array([0, end]), np.array([0, 10.0 * end])) for end in (1, 2, 3)]
    x, y = compute_median_curve(curves)
    assert x[-1] == 2
    assert y == pytest.approx(10 * x)
