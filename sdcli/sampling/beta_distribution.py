"""The CDF and the quantile function of the beta distribution, implemented without SciPy."""

import math
from itertools import count

BISECTION_STEPS = 50


def compute_beta_cdf(x: float, a: float, b: float) -> float:
    """Return the CDF of Beta(`a`, `b`) at `x`, by summing its hypergeometric series."""
    # The series converges slowly above this point, so use the symmetry I_x(a, b) = 1 - I_(1-x)(b, a) there.
    is_reflected = x > (a + 1) / (a + b + 2)
    if is_reflected:
        x, a, b = 1 - x, b, a
    total = term = 1.0
    for n in count():
        term *= x * (a + b + n) / (a + 1 + n)
        total += term
        if term < 1e-15 * total:
            break
    total *= math.exp(a * math.log(x) + b * math.log1p(-x) + math.lgamma(a + b) - math.lgamma(a + 1) - math.lgamma(b))
    return 1 - total if is_reflected else total


def compute_beta_quantile(probability: float, a: float, b: float) -> float:
    """Return the point at which the CDF of Beta(`a`, `b`) equals `probability`."""
    if probability in (0, 1):
        return probability
    low, high = 0.0, 1.0
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        if compute_beta_cdf(middle, a, b) < probability:
            low = middle
        else:
            high = middle
    return (low + high) / 2
