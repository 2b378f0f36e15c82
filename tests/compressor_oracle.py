"""Random calls of Compressor, and their keys in float64, one at a time."""

import numpy as np
from samples import rope_table

from cuops import Compressor


def key_at(position, kv, gates, bias, weight, table, eps=1e-6):
    """`kv` and `gates` have a row for each token of the sequence."""
    ratio, size = len(bias), len(weight)
    start = position + 1 - ratio
    window = [(token, slice(-size, None)) for token in range(start, position + 1)]
    if kv.shape[1] > size and start > 0:
        window += [(token, slice(size)) for token in range(start - ratio, start)]
    logits = np.array([gates[t, part].astype("f8") + bias[t % ratio, part].astype("f8") for t, part in window])
    shares = np.exp(logits - np.logaddexp.reduce(logits))
    key = sum(share * kv[t, part].astype("f8") for share, (t, part) in zip(shares, window, strict=True))
    key *= weight.astype("f8") / np.sqrt(np.mean(key**2) + eps)
    cos, sin = np.split(table[start].astype("f8"), 2)
    key[size - table.shape[1] :].view(complex)[...] *= cos + 1j * sin
    return key


class Case:
    """`lengths` has (queries, tokens) for each sequence. What no new key needs is NaN, or has no page."""

    def __init__(
        self, lengths, ratio=4, size=128, groups=2, rotary=64, page_size=8, dtype="bfloat16", packed=True, padding=0
    ):
        rng, longest = np.random.default_rng(0), max([tokens for _, tokens in lengths], default=0)
        self.op, self.lengths, self.padding = Compressor(ratio, out_dtype="float32"), lengths, padding
        self.tokens = [(2 * rng.standard_normal((2, n, groups * size))).astype(dtype) for _, n in lengths]
        self.weights = {
            "bias": rng.standard_normal((ratio, groups * size), np.float32),
            "norm_weight": rng.standard_normal(size, np.float32),
            "cos_sin_cache": rope_table(longest + 1, rotary),
        }
        self.table, self.packed = np.full((len(lengths), -(-longest // page_size)), -1, np.int32), packed
        self.caches = np.full((2, self.table.size + 1, page_size, groups * size), np.nan, dtype)
        self.pages = rng.permutation(self.table.size).reshape(self.table.shape)

    def completions(self):
        """The query, sequence and position of each new key."""
        queries = [(b, p) for b, (count, tokens) in enumerate(self.lengths) for p in range(tokens - count, tokens)]
        return [(t, b, p) for t, (b, p) in enumerate(queries) if p >= 0 and (p + 1) % self.op.ratio == 0]

    def arrays(self):
        page_size, window = self.caches.shape[2], self.weights["bias"].size // len(self.weights["norm_weight"])
        for _, b, position in self.completions():
            tokens = np.arange(max(position + 1 - window, 0), position + 1)
            entries, rows = np.divmod(tokens, page_size)
            self.table[b, entries] = self.pages[b, entries]
            self.caches[:, self.pages[b, entries], rows] = self.tokens[b][:, tokens]
        offsets = {"cu_seqlens_q": np.cumsum([0, *[queries for queries, _ in self.lengths]], dtype=np.int32)}
        return {
            "kv_cache": self.caches[0],
            "gate_cache": self.caches[1],
            "block_table": self.table,
            "seq_lens": np.int32([tokens for _, tokens in self.lengths]),
            **(offsets if self.packed else {}),
            **self.weights,
        }

    def expected(self):
        keys = np.zeros((sum(queries for queries, _ in self.lengths) + self.padding, len(self.weights["norm_weight"])))
        for token, b, position in self.completions():
            keys[token] = key_at(position, *self.tokens[b], *self.weights.values())
        return keys

    def run(self, backend, **changes):
        arrays = {name: backend.put(array) for name, array in {**self.arrays(), **changes}.items()}
        token_num = sum(queries for queries, _ in self.lengths) + self.padding if self.padding else None
        return backend.get(backend.run(self.op, **arrays, token_num=token_num))

    def check(self, backend):
        actual, expected = self.run(backend), self.expected()
        np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5, equal_nan=False)
        assert not actual[~expected.any(axis=1)].any()
