"""Distribution-free estimates with confidence intervals at level 1 - alpha.

Medians and their differences use only ranks, so infinity can stand for a threshold not reached.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

MAX_EXACT_PAIRS = 2500  # With more pairs, the Mann-Whitney test uses the normal approximation.


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def get_order_interval(values: Sequence[float], k: int) -> Estimate:
    """Return the median, bounded by the k-th smallest and largest values; unbounded if k < 1."""
    ordered = np.sort(values).tolist()
    lower, upper = ordered[(len(ordered) - 1) // 2], ordered[len(ordered) // 2]
    median = 0.0 if lower == -upper else (lower + upper) / 2  # Avoids inf - inf.
    if k < 1:
        return Estimate(median, -math.inf, math.inf)
    return Estimate(median, ordered[k - 1], ordered[-k])


def estimate_median(values: Sequence[float], alpha: float = 0.05) -> Estimate:
    """Return the median with the exact interval of the sign test."""
    n = len(values)
    binomial_cdf = accumulate(math.comb(n, i) / 2**n for i in range(n))
    return get_order_interval(values, sum(tail <= alpha / 2 for tail in binomial_cdf))


def estimate_shift(a: Sequence[float], b: Sequence[float], alpha: float = 0.05) -> Estimate:
    """Return the Hodges-Lehmann estimate of a - b with the Mann-Whitney interval."""
    differences = [0.0 if x == y else x - y for x in a for y in b]  # Equal infinities tie.
    return get_order_interval(differences, get_mann_whitney_rank(len(a), len(b), alpha))


@cache
def get_mann_whitney_rank(m: int, n: int, alpha: float) -> int:
    """Return the critical value of U plus 1 for samples of m and n; below 1 if there is none."""
    if m * n > MAX_EXACT_PAIRS:
        std = math.sqrt(m * n * (m + n + 1) / 12)
        return math.floor(m * n / 2 - NormalDist().inv_cdf(1 - alpha / 2) * std + 0.5)
    # u_counts[u] is the number of orderings with U = u. These are the coefficients of the product
    # over i of (1 - x^(n + i)) / (1 - x^i).
    u_counts = [1] + [0] * (m * n)
    for i in range(1, m + 1):
        for u in reversed(range(n + i, len(u_counts))):
            u_counts[u] -= u_counts[u - n - i]
        for u in range(i, len(u_counts)):
            u_counts[u] += u_counts[u - i]
    return sum(tail <= alpha / 2 * math.comb(m + n, m) for tail in accumulate(u_counts))


def estimate_proportion(flags: Sequence[float], alpha: float = 0.05) -> Estimate:
    """Return the proportion of true flags with the Wilson interval."""
    n = len(flags)
    p = sum(flags) / n
    z = NormalDist().inv_cdf(1 - alpha / 2)
    center = (p + z * z / (2 * n)) / (1 + z * z / n)
    half_width = z * math.sqrt(p * (1 - p) / n + z * z / (4 * n * n)) / (1 + z * z / n)
    return Estimate(p, max(0, center - half_width), min(1, center + half_width))


def estimate_proportion_difference(
    a: Sequence[float], b: Sequence[float], alpha: float = 0.05
) -> Estimate:
    """Return the proportion in a minus the proportion in b, with the Newcombe interval."""
    p, q = estimate_proportion(a, alpha), estimate_proportion(b, alpha)
    difference = p.value - q.value
    low = difference - math.hypot(p.value - p.low, q.high - q.value)
    high = difference + math.hypot(p.high - p.value, q.value - q.low)
    return Estimate(difference, low, high)
