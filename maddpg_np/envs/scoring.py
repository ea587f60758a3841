"""How an episode's scores are computed from its rewards. Each environment declares a Scoring."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class ScoreThreshold(NamedTuple):
    """A well-known value for the moving average of a score."""

    score: str  # The name of the score column.
    value: float
    key: str  # The summary key of the first episode at which the threshold was reached.
    label: str


@dataclass(frozen=True)
class Scoring:
    # Maps the agents' returns, and the sum over steps of the largest reward, to one value per name.
    compute_scores: Callable[[Sequence[float], float], tuple[float, ...]]
    names: tuple[str, ...] = ("score",)
    descriptions: tuple[str, ...] = ("the mean of the agents' returns",)
    score_label: str = "return"
    solved: ScoreThreshold | None = None
    benchmark: ScoreThreshold | None = None
    cooperative: bool = False  # Whether all agents maximize `score`, even if their returns differ.

    @property
    def thresholds(self) -> list[ScoreThreshold]:
        return [threshold for threshold in (self.solved, self.benchmark) if threshold]

    @property
    def x_axis_column(self) -> str:
        """The x-axis of learning curves. Thresholds are defined in episodes."""
        return "episode" if self.thresholds else "steps"


MEAN_RETURN = Scoring(lambda returns, _: (sum(returns) / len(returns),))
COURSE_SCORE = Scoring(  # The Udacity course defines `score`, and the article `rally_score`.
    lambda returns, max_reward_sum: (max(returns), max_reward_sum),
    names=("score", "rally_score"),
    descriptions=(
        "the larger of the two agents' returns",
        "the sum over steps of the larger of the two agents' rewards",
    ),
    score_label="course score",
    solved=ScoreThreshold("score", 0.5, "solved_episode", "solved"),
    benchmark=ScoreThreshold("rally_score", 4.4, "article_episode", "the article"),
    cooperative=True,
)


def infer_scoring(columns: Collection[str]) -> Scoring:
    """Return the Scoring that produced a stored episode table with these columns."""
    return COURSE_SCORE if set(COURSE_SCORE.names) <= set(columns) else MEAN_RETURN
