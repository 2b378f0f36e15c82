"""Batches for the indexer, and their scores by the formula, a query at a time. Nothing here is shared with cuops."""

import numpy as np
from backends import FP8
from top_k_oracle import top_k


def scores_of(query, weights, keys, scales):
    """Of one query `[H, D]`, in float64."""
    products = np.einsum("hd,jd->hj", query.astype(np.float64), keys.astype(np.float64))
    return scales * (weights.astype(np.float64)[:, None] * np.maximum(products, 0)).sum(0)


class IndexBatch:
    """Sequences of so many tokens and queries, in shuffled pages. What no query may use is NaN, or no page.

    Unless `real`, all values are small integers and powers of two, whose sums are exact in any order.
    """

    def __init__(self, lengths, queries=None, *, heads=64, page_size=64, ratio=1, padding=0, size=128, real=False):
        rng = np.random.default_rng([len(lengths), *lengths, heads])
        self.lengths, self.queries, self.ratio = lengths, queries, ratio
        counts = [1] * len(lengths) if queries is None else queries
        self.rows = [
            (s, n - count + i) for s, (n, count) in enumerate(zip(lengths, counts, strict=True)) for i in range(count)
        ]
        self.rows += [(0, -1)] * padding

        def values(*shape):
            drawn = rng.standard_normal(shape, np.float32) if real else rng.integers(-2, 3, shape).astype(np.float32)
            return drawn.astype(FP8)

        self.query = values(len(self.rows), heads, size)
        self.weights = values(len(self.rows), heads).astype(np.float32)
        self.keys = [values(length // ratio, size) for length in lengths]
        self.scales = [np.exp2(rng.uniform(-3, 3, len(keys)).round(9 * real)).astype(np.float32) for keys in self.keys]
        pages = [-(-len(keys) // page_size) for keys in self.keys]
        self.table = np.full((len(lengths), max(pages, default=0) + 1), -7, np.int32)
        free = iter(rng.permutation(sum(pages) + 1))
        for row, count in zip(self.table, pages, strict=True):
            row[:count] = [next(free) for _ in range(count)]
        self.cache = np.full((sum(pages) + 1, page_size, size + 4), 0xFF, np.uint8)
        self.columns = self.table.shape[1] * page_size
        self.store()

    def store(self):
        """Writes `keys` and `scales` to the cache."""
        count, page_size, size = *self.cache.shape[:2], self.query.shape[2]
        codes, scales = np.split(self.cache.reshape(count, -1), [page_size * size], 1)
        for row, keys, own_scales in zip(self.table, self.keys, self.scales, strict=True):
            page, slot = np.divmod(np.arange(len(keys)), page_size)
            codes[row[page, None], slot[:, None] * size + np.arange(size)] = keys.view(np.uint8)
            scales[row[page, None], slot[:, None] * 4 + np.arange(4)] = own_scales[:, None].view(np.uint8)

    def arguments(self, backend, index_dtype=np.int32, gaps=False):
        offsets = [] if self.queries is None else [np.cumsum([0, *self.queries])]
        indices = [np.array(each, index_dtype) for each in (self.table, self.lengths, *offsets)]
        cache = self.cache
        if gaps:  # a page is followed by four unused rows
            cache = backend.put(cache, gaps=(0, 4, 0))
        return [
            backend.put(self.query, gaps=(0, 1, 16) if gaps else 0),
            backend.put(self.weights, gaps=int(gaps), shift=int(gaps)),
            cache if gaps else backend.put(cache),
            *[backend.put(each, gaps=int(gaps)) for each in indices],
        ]

    def scores(self, unseen=-np.inf):
        result = np.full((len(self.rows), self.columns), unseen, np.float32)
        for t, (sequence, position) in enumerate(self.rows):
            if count := max(position + 1, 0) // self.ratio:
                keys = self.keys[sequence][:count], self.scales[sequence][:count]
                result[t, :count] = scores_of(self.query[t], self.weights[t], *keys)
        return result

    def choice(self, k):
        return top_k(self.scores(), k)
