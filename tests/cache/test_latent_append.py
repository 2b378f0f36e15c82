"""LatentAppend's bytes against an encoder that is written from the formats' definitions."""

import numpy as np
import pytest
from backends import BFLOAT16, FP8, assert_same_bits
from latent_oracle import Cache

from cuops import LatentAppend, SparseAttention

FORMATS = {
    "plain": ("plain", 96, "float16"),
    "float32": ("plain", 32, "float32"),
    "FP8": ("fp8", 160, "bfloat16"),
    "V3.2": ("v32", 576, "bfloat16"),
    "V4": ("v4", 512, "bfloat16"),
}


def random_rows(tokens, size, dtype):
    """Runs of 32 that differ widely in size."""
    rng = np.random.default_rng(0)
    return (
        rng.standard_normal((tokens, size)) * 2.0 ** rng.integers(-9, 9, (tokens, size // 32)).repeat(32, 1)
    ).astype(dtype)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("page_size", "paired"), [(64, False), (3, True)])
def test_bytes(backend, name, page_size, paired):
    kind, size, dtype = FORMATS[name]
    rows, slots = random_rows(9, size, dtype), np.int64([5, -1, 0, 2 * page_size + 2, 7, 1, -9, 4])
    scale = 0.3 if kind == "fp8" else None
    expected = Cache(kind, 3, page_size, size, dtype, scale or 1.0)
    cache = expected.put(backend, gaps=paired)
    for slot, row in zip(slots, rows, strict=False):
        if slot >= 0 and slot != 7:
            expected.write(slot, row)
    given = (
        tuple(backend.put(part, shift=1) for part in np.split(rows, [size - 24], 1)) if paired else backend.put(rows)
    )
    assert backend.run(LatentAppend(skip_slot=7), given, cache, backend.put(slots), k_scale=scale) is None
    assert_same_bits(backend.get(cache), expected.array)


@pytest.mark.parametrize("name", ["V3.2", "V4"])
def test_zeros_extremes_and_nan_come_back(backend, emulate_hopper, name):
    kind, size, _ = FORMATS[name]
    rows = np.zeros((4, size), BFLOAT16)
    rows[1, 0], rows[1, 130], rows[2, 3], rows[3, 3] = 2.0**120, 2.0**-30, np.nan, np.inf
    cache, slots = Cache(kind, 1, 4, size, BFLOAT16).put(backend), backend.put(np.arange(4))
    backend.run(LatentAppend(), backend.put(rows), cache, slots)
    query = backend.put(np.zeros((4, 1, size), BFLOAT16))
    out = backend.get(backend.run(SparseAttention(1.0), query, cache, backend.put(np.arange(4)[:, None])))
    assert_same_bits(out[:2, 0], rows[:2, :512])
    assert np.isnan(out[2:].astype(np.float32)).all()


@pytest.mark.parametrize("name", FORMATS)
def test_slot_past_the_cache(backend, name):
    kind, size, dtype = FORMATS[name]
    before = Cache(kind, 2, 4, size, dtype)
    cache = before.put(backend)
    with pytest.raises(IndexError, match="slot_mapping holds 8 at token 1"):
        backend.run(LatentAppend(), backend.put(random_rows(2, size, dtype)), cache, backend.put(np.int32([-1, 8])))
    assert_same_bits(backend.get(cache), before.array)


@pytest.mark.parametrize("scale", [0.0, np.nan])
def test_bad_scale_writes_nothing(backend, scale):
    cache, rows = backend.put(np.zeros((1, 2, 32), FP8)), backend.put(np.ones((1, 32), np.float16))
    with pytest.raises(IndexError, match="k_scale holds"):
        backend.run(LatentAppend(), rows, cache, backend.put(np.int32([0])), k_scale=backend.put(np.float32([scale])))
    assert not backend.get(cache).view(np.uint8).any()


def zeros(*shape, dtype=BFLOAT16):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cache": zeros(2, 4, 528, dtype=FP8)}, ValueError, "rows of 528 .* 656 bytes for 576 .* 584 bytes for 512"),
        ({"cache": zeros(2, 4, 656, dtype=FP8)}, ValueError, "rows of 656 .* no format for the 512"),
        ({"cache": zeros(2, 4, 584)}, ValueError, "rows of 584 bfloat16"),
        ({"cache": zeros(2, 4, 600, dtype=FP8)[..., :584]}, ValueError, "cache .* each page contiguous"),
        ({"cache": zeros(2, 3, 584, dtype=FP8)}, ValueError, "cache has pages .* multiple of 16: use an even"),
        ({"cache": zeros(2, 4, 1, 584, dtype=FP8)}, ValueError, "cache has shape"),
        ({"cache": zeros(2, 4, 512, dtype="float16")}, TypeError, "cache has dtype"),
        ({"rows": zeros(2, 512, dtype="float16")}, TypeError, "rows has dtype float16.* needs bfloat16"),
        ({"rows": zeros(1, 512)}, ValueError, "rows .* at least 2 rows"),
        ({"rows": zeros(2, 520)}, ValueError, "rows .* multiple of 32"),
        ({"rows": (zeros(2, 444), zeros(2, 68))}, ValueError, "rows .* multiple of 8"),
        ({"rows": (zeros(2, 448), zeros(3, 64))}, ValueError, r"rows\[1\] has shape"),
        ({"rows": (zeros(2, 512), None)}, TypeError, "rows holds None"),
        ({"k_scale": 2.0}, ValueError, "k_scale is given, but .* scales of their own"),
        ({"k_scale": 2.0, "cache": zeros(2, 4, 512)}, ValueError, "k_scale is given"),
        ({"k_scale": np.ones(2, "f4"), "cache": zeros(2, 4, 512, dtype=FP8)}, ValueError, "k_scale .* one element"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"rows": zeros(2, 512), "cache": zeros(2, 4, 584, dtype=FP8), "slot_mapping": [0, 1], **changes}
    with pytest.raises(error, match=message):
        LatentAppend()(**arguments)
