"""MaskedAttention against float64 under a dense mask, on both loops."""

import numpy as np
import pytest
from attention_oracle import assert_close, attend
from backends import assert_same_bits
from schedules import force, require_teams

import cuops
from cuops.compat.paddle import flashmask_attention

HEADS, KEY_HEADS = 4, 2


def is_hidden(row, query, causal):
    """The table of the docstring, for one key."""
    a, b, c, d = [*map(int, row), None, None, None][:4]
    if len(row) == 1:
        return query >= a
    if len(row) == 4:
        return ((a <= query) & (query < b)) | ((c <= query) & (query < d))
    return (a <= query) & (query < b) if causal else (query >= a) | (query < b)


def arrays_of(batch, queries, keys):
    rng = np.random.default_rng(0)
    shapes = (queries, HEADS), (keys, KEY_HEADS), (keys, KEY_HEADS)
    return [rng.standard_normal((batch, *shape, 32)).astype(np.float16) for shape in shapes]


def expected(arrays, mask, causal, **options):
    query, results = np.arange(arrays[0].shape[1]), []
    for b, sequence in enumerate(zip(*arrays, strict=True)):
        hidden = [[is_hidden(row, query, causal) for row in rows] for rows in mask[b % len(mask)]]
        shown = ~np.repeat(hidden, HEADS // len(hidden), axis=0).swapaxes(1, 2)
        results.append(attend(*sequence, causal=causal, shown=shown, **options))
    return [np.stack(each) for each in zip(*results, strict=True)]


def random_mask(shape, queries, dtype):
    """Runs of equal rows, so that whole tiles are hidden or shown, with stray rows, and values of any size."""
    rng, limits = np.random.default_rng(shape), np.iinfo(dtype)
    values = np.array(
        [limits.min, -1, 0, 1, *range(0, queries, 16), queries - 1, queries, 2**30 + 1, limits.max], dtype
    )
    runs = rng.choice(values, (*shape[:2], shape[2] // 128 + 1, shape[3])).repeat(128, axis=2)[:, :, : shape[2]]
    stray = (rng.random(shape) < 0.2) & (np.arange(shape[2]) // 64 % 5 == 3)[:, None]
    return np.where(stray, rng.choice(values, shape), runs)


@pytest.mark.parametrize("backend", ["numpy", "emulator", pytest.param("cupy", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(
    ("arch", "causal", "shape", "dtype"),
    [
        (90, True, (2, 1, 1), np.int32),
        (80, True, (1, KEY_HEADS, 2), np.int64),
        (90, False, (1, HEADS, 2), np.int64),
        (90, False, (2, KEY_HEADS, 4), np.int32),
        (75, False, (2, HEADS, 4), np.int32),
    ],
    ids=str,
)
def test_random_masks(backend, pretend, arch, causal, shape, dtype):
    pretend(backend, arch, 2)
    arrays, sinks = arrays_of(2, 100, 390), np.float32([0, 1, -np.inf, 2])
    mask = random_mask((*shape[:2], 390, shape[2]), 100, dtype)
    given = [*map(backend.put, arrays), backend.put(mask, order=(0, 1, 3, 2))]
    results = backend.run(cuops.MaskedAttention(causal=causal), *given, sinks=backend.put(sinks), return_lse=True)
    assert_close([backend.get(array) for array in results], expected(arrays, mask, causal, sinks=sinks), "float16")


@pytest.mark.parametrize("backend", ["emulator", pytest.param("cupy", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(("arch", "multiprocessors"), [(90, 2), (90, 9), (75, 9)])
def test_hidden_tiles_are_not_read(backend, pretend, monkeypatch, arch, multiprocessors):
    """They are more than a warp looks at in one go. With more multiprocessors, they are cut, and have levels."""
    pretend(backend, arch, multiprocessors)
    force(monkeypatch, "shares")
    monkeypatch.setattr("cuops._ops.attention.flashmask._MOST_AT_TOP", 128 if multiprocessors == 2 else 2)
    arrays, mask = arrays_of(1, 3, 70 * 128), np.tile(np.int32([0, 2, 2, 3]), (1, 1, 70 * 128, 1))
    for key, row in ((5, [0, 0, 0, 0]), (67 * 128, [1, 2, 0, 0])):
        mask[0, 0, key] = row
    wanted = expected(arrays, mask, False)
    for array in arrays[1:]:
        array[0, 128 : 67 * 128] = array[0, 68 * 128 :] = np.nan
    mask = backend.put(mask.repeat(KEY_HEADS if arch == 90 else HEADS, axis=1))
    results = backend.run(cuops.MaskedAttention(), *map(backend.put, arrays), mask, return_lse=True)
    assert_close([backend.get(array) for array in results], wanted, "float16")


@pytest.mark.parametrize("backend", ["emulator", pytest.param("cupy", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("queries", [pytest.param(3, marks=pytest.mark.variant("emulator")), 20], ids=["thin", "wgmma"])
def test_mask_in_teams(backend, pretend, monkeypatch, queries):
    pretend(backend, 90, 132)
    require_teams(monkeypatch)
    arrays, mask = arrays_of(2, queries, 900), random_mask((2, KEY_HEADS, 900, 4), queries, np.int32)
    results = backend.run(cuops.MaskedAttention(), *map(backend.put, (*arrays, mask)), return_lse=True)
    assert_close([backend.get(array) for array in results], expected(arrays, mask, False), "float16")


@pytest.mark.parametrize("columns", [2, 4])
def test_mask_of_attn_mask_q_gives_packed_attention(columns):
    query, key, value = (array[0] for array in arrays_of(1, 50, 320))
    offsets = np.int32([0, 1, 20, 48]), np.int32([0, 270, 280, 315])
    mask = cuops.AttnMaskQ(columns=columns, window=9)(*offsets, None, 320)
    wanted = cuops.Attention(causal=True, window=9)(query, key, value, *offsets)
    np.testing.assert_allclose(cuops.MaskedAttention()(query, key, value, mask)[:48], wanted[:48], atol=2e-3)


@pytest.mark.parametrize(
    ("causal", "shape"),
    [(True, (1, 1, 5, 4)), (False, (1, 1, 5, 1)), (False, (3, 1, 5, 2)), (False, (1, 3, 5, 2)), (False, (1, 1, 4, 2))],
)
def test_mask_of_the_wrong_shape(causal, shape):
    with pytest.raises(ValueError, match=r"startend_row_indices has shape .* needs \[1 or 2, 1 or 2 or 4, 5, "):
        cuops.MaskedAttention(causal=causal)(*arrays_of(2, 3, 5), np.zeros(shape, np.int32))


def test_paddles_function():
    arrays = arrays_of(2, 9, 9)
    mask = np.stack([np.arange(9) + 3, np.arange(9) - 2], axis=1)[None, None]  # as Paddle spells a window of 2
    out, lse = flashmask_attention(*arrays, mask, return_softmax_lse=True, softmax_scale=0.1)
    assert_close((out, lse.swapaxes(1, 2)), expected(arrays, mask, False, scale=0.1), "float16")
    assert_same_bits(flashmask_attention(*arrays, window_size=2, softmax_scale=0.1, dropout=0.5, training=False), out)
    assert_same_bits(flashmask_attention(*arrays, window_size=np.int64(2), softmax_scale=0.1), out)
    for name, value in (("dropout", 0.5), ("block_mask", mask), ("return_seed_offset", True)):
        with pytest.raises(NotImplementedError, match=name):
            flashmask_attention(*arrays, mask, **{name: value})
    with pytest.raises(ValueError, match="window_size"):
        flashmask_attention(*arrays, mask, window_size=2)
