"""Count how often the 95% interval of `evaluate` covers a Tennis policy's long-run score.

python benchmarks/interval_coverage.py RUN...
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from maddpg_np import evaluate

TRIALS_PER_POLICY = 6
REFERENCE_EPISODES = 3000

if __name__ == "__main__":
    covered = []
    for run in sys.argv[1:]:
        reference = evaluate(run, REFERENCE_EPISODES, seed=0)["score"]
        results = [evaluate(run, seed=seed) for seed in range(1, 1 + TRIALS_PER_POLICY)]
        half_widths = [1.96 * result["score_se"] for result in results]
        for result, half_width in zip(results, half_widths, strict=True):
            covered.append(abs(result["score"] - reference) <= half_width)
        mean_half_width = sum(half_widths) / len(half_widths)
        print(f"{run}: long-run score {reference:.2f}, mean half-width {mean_half_width:.2f}")
    print(f"Covered in {sum(covered)} of {len(covered)} trials.")
