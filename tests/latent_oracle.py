"""DeepSeek's cache formats byte by byte, as their definitions read, and batches whose unseen rows are all NaN."""

import dataclasses
import functools
import math
import struct

import numpy as np
from attention_oracle import assert_close, attend
from backends import BFLOAT16, FP8

import cuops

ROW_BYTES = {"v32": 656, "v4": 584}


def encode_row(kind, row, exact=False):
    """The bytes of a row and of its scales, and the float64 that they stand for. `exact` scales are amax / 448."""
    count, block = {"v32": (512, 128), "v4": (448, 64)}[kind]
    codes, scales, values = b"", [], []
    for start in range(0, count, block):
        part = row[start : start + block].astype(np.float64)
        needed = max(abs(part).max(), 1e-10) / 448
        scales.append(float(np.float32(needed)) if exact else 2.0 ** math.ceil(math.log2(needed)))
        stored = np.clip(part / scales[-1], -448, 448).astype(FP8)
        codes, values = codes + stored.tobytes(), [*values, *stored.astype(np.float64) * scales[-1]]
    tail = row[count:].astype(BFLOAT16)
    values = np.array([*values, *tail.astype(np.float64)])
    if kind == "v32":
        return codes + struct.pack("<4f", *scales) + tail.tobytes(), b"", values
    return codes + tail.tobytes(), bytes([127 + int(math.log2(scale)) for scale in scales] + [0]), values


class Cache:
    """It starts as NaN. `values` has what each slot stands for."""

    def __init__(self, kind, pages, page_size, size, dtype, scale=1.0):
        self.kind, self.page_size, self.scale = kind, page_size, scale
        self.values = np.full((pages * page_size, size), np.nan)
        if kind in ROW_BYTES:
            self.array = np.full((pages, page_size, ROW_BYTES[kind]), 0xFF, np.uint8)
        else:
            self.array = np.full((pages, page_size, size), np.nan, FP8 if kind == "fp8" else dtype)

    def write(self, slot, row, exact=False):
        page, place = divmod(slot, self.page_size)
        if self.kind not in ROW_BYTES:
            scaled = np.clip(row.astype(np.float32) / np.float32(self.scale), -448, 448)
            self.array[page, place] = scaled if self.kind == "fp8" else row
            self.values[slot] = self.array[page, place].astype(np.float64) * self.scale
            return
        data, scales, self.values[slot] = encode_row(self.kind, row, exact)
        flat = self.array[page].reshape(-1)
        flat[place * len(data) :][: len(data)] = list(data)
        flat[self.page_size * len(data) + place * len(scales) :][: len(scales)] = list(scales)

    def put(self, backend, gaps=0):
        """Pages of rows with scales are contiguous, and start on 16 bytes."""
        if self.kind not in ROW_BYTES:
            return backend.put(self.array, gaps=(0, gaps, 8 * gaps))
        return backend.put(self.array, gaps=(0, 2 * gaps + self.page_size % 2, 0))


@dataclasses.dataclass
class Latent:
    """What the dense and the sparse case share."""

    _: dataclasses.KW_ONLY
    kind: str = "plain"
    heads: int = 3
    sizes: tuple = (96, 64)
    """D and `value_size`. A format with scales has its own D."""
    dtype: str = "float16"
    page_size: int = 16
    split: int = 0
    """Where the query is cut into a pair."""
    exact: bool = False
    gaps: int = 0
    settings: dict = dataclasses.field(default_factory=dict)
    seed: int = 0

    def start(self, kind, tokens):
        if self.kind in ROW_BYTES:
            self.sizes, self.dtype = ({"v32": 576, "v4": 512}[self.kind], self.sizes[1]), "bfloat16"
        self.rng, self.k_scale = np.random.default_rng(self.seed), 0.37 if self.kind == "fp8" else None
        self.op = kind(self.sizes[0] ** -0.5, value_size=self.sizes[1], **self.settings)
        self.query = self.rng.standard_normal((tokens, self.heads, self.sizes[0])).astype(self.dtype)

    def filled(self, pages, page_size, slots):
        cache = Cache(self.kind, pages, page_size, self.sizes[0], self.dtype, self.k_scale or 1.0)
        for slot in slots:
            gains = 2.0 ** self.rng.integers(-2, 2, self.sizes[0] // 32)  # so that blocks differ in their scales
            cache.write(slot, self.rng.standard_normal(self.sizes[0]) * gains.repeat(32), self.exact)
        return cache

    def attend(self, query, rows, **options):
        return attend(query, rows[:, None], rows[:, None, : self.sizes[1]], scale=self.op.scale, **options)

    def run(self, backend, **changes):
        parts = tuple(map(backend.put, np.split(self.query, [self.split], axis=2))) if self.split else None
        arguments = {"query": parts or backend.put(self.query), "k_scale": self.k_scale, **self.put(backend), **changes}
        return [backend.get(array) for array in backend.run(self.op, **arguments, return_lse=True)]

    def check(self, backend, **changes):
        # With scales that are no powers of two, the kernels round each element to bfloat16.
        assert_close(self.run(backend, **changes), self.expected, self.dtype, 1e-2 if self.exact else 2e-4)


@dataclasses.dataclass
class Dense(Latent):
    lengths: list
    """Each sequence's queries and keys."""
    offsets: bool = True
    padding: int = 0

    def __post_init__(self):
        self.starts = np.cumsum([0, *[queries for queries, _ in self.lengths]])
        self.start(cuops.LatentAttention, self.starts[-1] + self.padding)
        self.query[self.starts[-1] :] = np.nan
        needed = [keys if queries else 0 for queries, keys in self.lengths]
        counts = [-(-keys // self.page_size) for keys in needed]
        pages = iter(self.rng.permutation(sum(counts) + 2))
        self.table = np.full((len(counts), max(-(-k // self.page_size) for _, k in self.lengths) + 1), -7, np.int32)
        for row, count in zip(self.table, counts, strict=True):
            row[:count] = [next(pages) for _ in range(count)]
        self.slots = [
            [row[key // self.page_size] * self.page_size + key % self.page_size for key in range(keys)]
            for row, keys in zip(self.table, needed, strict=True)
        ]
        self.cache = self.filled(sum(counts) + 2, self.page_size, [slot for row in self.slots for slot in row])

    @functools.cached_property
    def expected(self):
        queries = np.split(self.query, self.starts[1:])
        results = [
            self.attend(query, self.cache.values[slots], causal=self.op.causal)
            for query, slots in zip(queries, [*self.slots, []], strict=True)
        ]
        return [np.concatenate(arrays) for arrays in zip(*results, strict=True)]

    def put(self, backend):
        arrays = {"block_table": self.table, "seq_lens": np.int32([keys for _, keys in self.lengths])}
        arrays |= {"cu_seqlens_q": np.int32(self.starts)} if self.offsets else {}
        return {"cache": self.cache.put(backend, self.gaps)} | {name: backend.put(a) for name, a in arrays.items()}


@dataclasses.dataclass
class Sparse(Latent):
    tokens: int
    widths: tuple
    """K, of one list or of two. Slots repeat, and a fifth of them and all of the first query's are negative."""
    has_lengths: tuple = (False, False)
    sinks: bool = False
    index_type: type = np.int32

    def __post_init__(self):
        self.start(cuops.SparseAttention, self.tokens)
        self.query[0] = np.nan
        self.sink_values = self.rng.standard_normal(self.heads).astype(np.float32) if self.sinks else None
        self.lists = []
        for width, page_size, has_lengths in zip(self.widths, (self.page_size, 3), self.has_lengths, strict=False):
            pages = -(-60 // page_size)
            used = 1 + self.rng.permutation(pages * page_size - 1)[:40]  # slot 0 stays NaN
            slots = self.rng.choice(used, (self.tokens, width)).astype(self.index_type)
            slots[self.rng.random(slots.shape) < 0.2], slots[0] = -1, -5
            lengths = self.rng.integers(0, width + 1, self.tokens, self.index_type) if has_lengths else None
            if has_lengths:
                slots[np.arange(width) >= lengths[:, None]] = 2**30
            self.lists.append((self.filled(pages, page_size, used), slots, lengths))

    def rows_of(self, token):
        return np.concatenate(
            [cache.values[[s for s in slots[token] if 0 <= s < 2**30]] for cache, slots, _ in self.lists]
        )

    @functools.cached_property
    def expected(self):
        options = {"causal": False, "sinks": self.sink_values}
        results = [self.attend(self.query[t : t + 1], self.rows_of(t), **options) for t in range(self.tokens)]
        return [np.concatenate(arrays) for arrays in zip(*results, strict=True)]

    def put(self, backend):
        first, *extra = [
            (cache.put(backend, self.gaps), *[backend.put(array) for array in arrays if array is not None])
            for cache, *arrays in self.lists
        ]
        arrays = dict(zip(("cache", "slots", "lengths"), first, strict=False)) | {"extra": extra[0] if extra else None}
        return arrays | ({"sinks": backend.put(self.sink_values)} if self.sinks else {})
