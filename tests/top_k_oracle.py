"""The k largest scores by a stable sort, and scores that are hard to choose from."""

import numpy as np


def top_k(scores, k, lengths=None):
    chosen = np.full((len(scores), k), -1, np.int32)
    for index, row in enumerate(scores):
        row = row[: None if lengths is None else max(lengths[index], 0)].astype(np.float64)
        order = np.argsort(-row, kind="stable")  # which puts NaN last
        best = np.sort(order[row[order] > -np.inf][:k])
        chosen[index, : best.size] = best
    return chosen


def _sprinkled(rng, n, values, share):
    return np.where(rng.random(n) < share, rng.choice(values, n), rng.standard_normal(n))


SPREADS = {
    "normal": lambda rng, n: rng.standard_normal(n),
    "negative": lambda rng, n: -5 - rng.random(n),
    "equal": lambda rng, n: np.full(n, rng.choice([0, -3.5, 1e20])),
    "ascending": lambda rng, n: np.sort(rng.standard_normal(n)),
    "descending": lambda rng, n: -np.sort(rng.standard_normal(n)),
    "narrow": lambda rng, n: 1 + 1e-6 * rng.random(n),
    "ties of a few": lambda rng, n: rng.integers(0, n // 16 + 1, n),
    "zeros of both signs": lambda rng, n: np.where(rng.random(n) < 0.002, rng.random(n), rng.choice([0.0, -0.0], n)),
    "a tie among others": lambda rng, n: _sprinkled(rng, n, [2.0], 0.4),
    "subnormal": lambda rng, n: rng.integers(-999, 999, n) * 2.0**-149,
    "every magnitude": lambda rng, n: rng.choice([-1, 1], n) * 2 ** rng.uniform(-149, 127, n),
    "not finite": lambda rng, n: _sprinkled(rng, n, [np.nan, -np.nan, np.inf, -np.inf], 0.01),
    "mostly infinite": lambda rng, n: _sprinkled(rng, n, [np.inf], 0.7),
    "mostly masked": lambda rng, n: _sprinkled(rng, n, [np.nan, -np.inf], 0.997),
    "masked by a number": lambda rng, n: np.where(np.arange(n) < n // 8, rng.standard_normal(n), -1e9),
    "all masked": lambda rng, n: np.full(n, -np.inf),
}


def spread_rows(columns, dtype=np.float32, seed=0, names=SPREADS):
    """A row of each of these spreads."""
    rng = np.random.default_rng(seed)
    with np.errstate(over="ignore"):
        return np.stack([SPREADS[name](rng, columns) for name in names]).astype(np.float32).astype(dtype)
