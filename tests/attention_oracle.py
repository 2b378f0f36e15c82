"""Attention row by row in float64, as its definition reads, and batches whose unseen keys are all NaN."""

import dataclasses
import functools
import itertools

import numpy as np
from backends import FP8

import cuops
from cuops._ops.attention.dropout import gains

TOLERANCES = {"float16": 2e-3, "bfloat16": 1.2e-2, "float32": 2e-5, "float64": 1e-12}
"""Of a row's L2 error, relative to its norm. Weights and results are each rounded once to the dtype."""


def sees(queries, keys, i, causal=True, window=None, tree=None):
    """Which keys query i of a sequence sees."""
    p, j = keys - queries + i, np.arange(keys)
    seen = j <= p if causal else np.ones(keys, bool)
    if tree is not None and queries <= tree.shape[1]:
        past = keys - queries
        seen = np.array([key < past or bool(tree[i, key - past]) for key in j], bool)
        depths = [sum(map(bool, tree[n, :n])) for n in range(queries)]
        p, j = past + depths[i], np.array([key if key < past else past + depths[key - past] for key in j], int)
    if isinstance(window, int):
        seen &= abs(p - j) < window
    elif window is not None:
        seen &= ((p - window[0] <= j) | (window[0] == -1)) & ((j <= p + window[1]) | (window[1] == -1))
    return seen


def attend(query, key, value, *, scale=None, softcap=None, sinks=None, shown=None, slopes=None, gain=None, **mask):
    """One sequence: `[nq, H, Dv]` and its LSE. `shown` is a further mask `[H, nq, nk]`, and `gain` that of dropout."""
    query, key, value = (np.asarray(array, np.float64) for array in (query, key, value))
    (queries, heads, size), group = query.shape, query.shape[1] // key.shape[1]
    out, lse = np.zeros((queries, heads, value.shape[2])), np.full((queries, heads), -np.inf)
    for i in range(queries):
        seen = sees(queries, len(key), i, **mask)
        for head in range(heads):
            own = seen if shown is None else seen & shown[head, i]
            keys, values = key[own, head // group], value[own, head // group]
            scores = keys @ query[i, head] * (size**-0.5 if scale is None else scale)
            scores = softcap * np.tanh(scores / softcap) if softcap else scores
            if slopes is not None:
                scores -= float(slopes[head]) * abs(len(key) - queries + i - np.flatnonzero(own))
            lse[i, head] = np.logaddexp.reduce([*scores, -np.inf if sinks is None else float(sinks[head])])
            out[i, head] = np.exp(scores - lse[i, head]) * (1 if gain is None else gain[head, i, own]) @ values
    return out, lse


SEED = 2**40 + 7


def gain_of(op, sequence, heads, queries, keys, seed=SEED):
    """Any mask would be right, so this one is the op's own. test_alibi_and_dropout.py shows that it is random."""
    chance = getattr(op, "dropout", 0)
    return gains(chance, seed, sequence, heads, np.arange(queries), np.arange(keys)) if chance else None


def slopes_for(sequences, heads):
    """Steep, flat and negative ones."""
    return np.resize(np.float32([0.5, 0.01, -0.3, 0.1, 0.04]), (sequences, heads))


def assert_close(actual, expected, dtype, lse_tolerance=2e-4):
    """Row by row, so that no wrong row hides among right ones. NaN fails."""
    (out, lse), (wanted, wanted_lse) = actual, expected
    assert (out.dtype, out.shape, lse.dtype, lse.shape) == (dtype, wanted.shape, np.float32, wanted_lse.shape)
    error, norm = (np.linalg.norm(array, axis=-1) for array in (out.astype(np.float64) - wanted, wanted))
    wrong = np.argwhere(~(error <= TOLERANCES[np.dtype(dtype).name] * norm))
    assert not len(wrong), f"{len(wrong)} rows are wrong; {wrong[0]} by {error[tuple(wrong[0])]}"
    np.testing.assert_allclose(lse, wanted_lse, rtol=1e-5, atol=lse_tolerance)


@dataclasses.dataclass
class Case:
    lengths: list
    """Each sequence's queries and keys."""
    heads: tuple = (2, 1)
    sizes: tuple = (32, 32)
    dtype: str = "float16"
    page_size: int = 0
    """0 for `Attention`."""
    fp8: tuple = (False, False)
    padding: int = 0
    sinks: bool = False
    alibi: bool = False
    tree: int = 0
    offsets: bool = True
    gaps: int = 0
    settings: dict = dataclasses.field(default_factory=dict)
    options: dict = dataclasses.field(default_factory=dict)
    seed: int = 0

    @functools.cached_property
    def op(self):
        return (cuops.PagedAttention if self.page_size else cuops.Attention)(**{"causal": True, **self.settings})

    def __post_init__(self):
        rng, (heads, key_heads) = np.random.default_rng(self.seed), self.heads
        self.starts = np.cumsum([0, *[queries for queries, _ in self.lengths]])
        tokens = self.starts[-1] + self.padding
        self.query = rng.standard_normal((tokens, heads, self.sizes[0])).astype(self.dtype)
        self.query[self.starts[-1] :] = np.nan
        self.sink_values = rng.standard_normal(heads).astype(self.dtype) if self.sinks else None
        self.slopes = slopes_for(len(self.lengths), heads) if self.alibi else None
        self.tree_mask = rng.random((tokens, self.tree)) < 0.6 if self.tree else None
        self.scales = [rng.uniform(0.5, 2, key_heads).astype(np.float32) if fp8 else None for fp8 in self.fp8]
        self.keys, self.seen = [], []
        for (queries, keys), start in zip(self.lengths, self.starts, strict=False):
            mask = self.mask(start)
            self.seen.append(
                np.any([np.zeros(keys, bool), *(sees(queries, keys, i, **mask) for i in range(queries))], 0)
            )
            pair = [rng.standard_normal((keys, key_heads, size)) for size in self.sizes]
            self.keys.append(
                [array.astype(FP8 if fp8 else self.dtype) for array, fp8 in zip(pair, self.fp8, strict=True)]
            )
            for array in self.keys[-1]:
                array[~self.seen[-1]] = np.nan
        self.rng = rng

    def is_in_tree(self, queries, keys):
        """A key that only the tree hides still needs its page."""
        return (np.arange(keys) >= keys - queries) & (0 < queries <= self.tree)

    def mask(self, start):
        tree = None if self.tree_mask is None else self.tree_mask[start:]
        return {"causal": self.op.causal, "window": self.op.window, "tree": tree}

    @functools.cached_property
    def expected(self):
        scoring, results = {"scale": self.op.scale, "softcap": self.op.softcap, "sinks": self.sink_values}, []
        nothing = [np.zeros((0, self.heads[1], size)) for size in self.sizes]
        rows = itertools.pairwise([*self.starts, len(self.query)])
        for b, ((start, end), pair) in enumerate(zip(rows, [*self.keys, nothing], strict=True)):
            scoring["slopes"] = self.slopes[b] if self.alibi and b < len(self.slopes) else None
            scoring["gain"] = gain_of(self.op, b, self.heads[0], end - start, len(pair[0]))
            scaled = [
                a if s is None else a.astype(np.float64) * s[:, None] for a, s in zip(pair, self.scales, strict=True)
            ]
            results.append(attend(self.query[start:end], *scaled, **scoring, **self.mask(start)))
        return [np.concatenate(arrays) for arrays in zip(*results, strict=True)]

    @functools.cached_property
    def arrays(self):
        """By the op's names."""
        counts = [keys for _, keys in self.lengths]
        arrays = {"query": self.query, "cu_seqlens_q": np.int32(self.starts) if self.offsets else None}
        arrays |= {"sinks": self.sink_values, "alibi_slopes": self.slopes}
        if not self.page_size:
            arrays["seed"] = np.int64([SEED]) if self.op.dropout else None
            tail = [np.full((3 * self.offsets, self.heads[1], size), np.nan, self.dtype) for size in self.sizes]
            key, value = (np.concatenate(parts) for parts in zip(*self.keys, tail, strict=True))
            return arrays | {
                "key": key,
                "value": value,
                "cu_seqlens_k": np.cumsum([0, *counts]) if self.offsets else None,
            }

        size = self.page_size
        spans = [
            np.maximum.accumulate(seen) | self.is_in_tree(*n) for seen, n in zip(self.seen, self.lengths, strict=True)
        ]
        needs = [[seen[start : start + size].any() for start in range(0, len(seen), size)] for seen in spans]
        pages = iter(self.rng.permutation(count := sum(map(sum, needs)) + 2))
        table = np.full(
            (len(counts), max(map(len, needs), default=0) + 1), -(2**31), np.int32
        )  # where it is not needed
        dtypes = [FP8 if fp8 else self.dtype for fp8 in self.fp8]
        caches = [np.full((count, size, self.heads[1], d), np.nan, t) for d, t in zip(self.sizes, dtypes, strict=True)]
        for b, needed in enumerate(needs):
            for place in np.flatnonzero(needed):
                table[b, place] = next(pages)
                for cache, array in zip(caches, self.keys[b], strict=True):
                    rows = array[place * size : (place + 1) * size]
                    cache[table[b, place], : len(rows)] = rows
        arrays |= {"key_cache": caches[0], "value_cache": caches[1], "block_table": table, "seq_lens": np.int32(counts)}
        return arrays | {"k_scale": self.scales[0], "v_scale": self.scales[1], "tree_mask": self.tree_mask}

    def put(self, backend):
        def place(name, array):
            order = (0, 2, 1, 3) if self.gaps and name == "value_cache" else None  # head-major pages
            return backend.put(array, gaps=(0,) * (array.ndim - 1) + (self.gaps,), order=order)

        return {name: place(name, array) for name, array in self.arrays.items() if array is not None}

    def run(self, backend, **changes):
        results = backend.run(self.op, **{**self.put(backend), **self.options, **changes}, return_lse=True)
        return [backend.get(array) for array in results]

    def check(self, backend, **changes):
        assert_close(self.run(backend, **changes), self.expected, self.dtype)
