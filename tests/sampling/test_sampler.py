"""Sampler's tokens on every backend: by its definition, at the edge of each filter, and for bad input."""

import numpy as np
import pytest
import sampler_oracle as oracle
from backends import BFLOAT16, Emulator

import cuops
from cuops._ops.sampling import sampler
from cuops._ops.sampling.philox import random_words

SAMPLE = cuops.Sampler()
SMALL, LARGE = 1000, 9000
"""Vocabularies. Each takes a build of the kernel, so the tests share them."""
DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
SETTINGS = [
    {"temperature": 0},
    {},
    {"temperature": 0.6, "top_k": 1},
    {"top_k": 20, "top_p": 0.9},
    {"temperature": 2.5, "top_k": 30, "top_p": 0.8, "min_p": 0.5},
    {"temperature": 3, "top_k": 300},
    {"top_k": 700, "top_p": 0.5},
    {"top_k": 2**40},
    {"top_p": 0.9},
    {"top_p": 0.02},
    {"top_p": 0},
    {"temperature": 1.5, "min_p": 0.1},
    {"min_p": 1},
]
SPREADS = {
    "normal": lambda normal: 3 * normal,
    "equal": lambda normal: 0 * normal,  # 0 and -0
    "five values": lambda normal: normal.round().clip(-2, 2),
    "mostly zero": lambda normal: (normal - 1.5).clip(0),
    "narrow": lambda normal: 100 + normal / 4096,
    "sorted": lambda normal: np.sort(normal) - 50,
    "masked": lambda normal: np.where(np.arange(normal.size) // 100 == 1, normal, -np.inf),
    "wide": lambda normal: -np.exp2(3 * normal).clip(0, 6e4),
}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def by_row(settings):
    return {
        name: np.array([each.get(name, default) for each in settings], np.int64 if name == "top_k" else np.float32)
        for name, default in DEFAULTS.items()
    }


def draw(backend, logits, seeds=None, positions=None, **options):
    seeds = np.arange(len(logits)) if seeds is None else seeds
    positions = np.zeros(len(logits), np.int32) if positions is None else positions
    options = {name: backend.put(option, gaps=1) if np.ndim(option) else option for name, option in options.items()}
    return backend.get(backend.run(SAMPLE, *map(backend.put, (logits, seeds, positions)), **options))


def on_host(logits, **options):
    return SAMPLE(logits, np.arange(len(logits)), np.zeros(len(logits), np.int32), **options)


@pytest.fixture
def clusters(backend, emulate_hopper, monkeypatch):
    """Has the emulator share a LARGE row between eight small blocks."""
    if isinstance(backend, Emulator):
        monkeypatch.setattr(sampler, "_team", lambda gpu, vocabulary: (8, 64))


def test_the_oracle_has_the_published_philox():
    assert oracle.philox([0, 0, 0, 0]) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize(("dtype", "vocabulary"), [(np.float32, SMALL), (np.float16, 257), (BFLOAT16, SMALL + 2)])
def test_tokens_are_the_oracles(backend, dtype, vocabulary):
    logits = np.stack([spread(normal(vocabulary)) for spread in SPREADS.values() for _ in SETTINGS]).astype(dtype)
    settings, rng = SETTINGS * len(SPREADS), np.random.default_rng(0)
    seeds, positions = rng.integers(-(2**63), 2**63, (2, len(logits)))
    expected = [
        oracle.draw(row, int(seed), int(position), **options)
        for row, seed, position, options in zip(logits, seeds, positions, settings, strict=True)
    ]
    assert draw(backend, logits, seeds, positions, **by_row(settings)).tolist() == expected


def edges(vocabulary, **options):
    """Rows in which the luckiest token is the best that the filters drop, and the next the worst that they keep."""
    rows = []
    for seed, spread in enumerate(SPREADS.values()):
        falling = -np.sort(-spread(normal(vocabulary)).astype(np.float32))
        kept = len(oracle.probabilities(falling, **options))
        by_luck = np.argsort(random_words(np.array([seed]), np.array([0]), vocabulary)[0])
        rows.append(np.empty_like(falling))
        rows[-1][by_luck] = np.roll(falling[::-1], kept + 1)
    return np.stack(rows)


@pytest.mark.parametrize("top_k", [2, 33, 200, 3000])
def test_top_k_ends_at_the_right_token(backend, clusters, top_k):
    options = {"temperature": 1e9, "top_k": top_k}  # so hot that only luck counts
    logits = edges(LARGE, **options)
    tokens = draw(backend, logits, **options)
    np.testing.assert_array_equal(tokens, on_host(logits, **options))
    assert logits[0, tokens[0]] == np.sort(logits[0])[-top_k]


@pytest.mark.parametrize("top_k", [0, 20, 300])
def test_top_p_ends_at_the_right_token(backend, top_k):
    options = {"temperature": 1e3, "top_k": top_k, "top_p": 0.7303}
    logits = edges(SMALL, **options)
    tokens = draw(backend, logits, **options)
    np.testing.assert_array_equal(tokens, on_host(logits, **options))
    assert logits[0, tokens[0]] == min(logits[0, list(oracle.probabilities(logits[0], **options))])


def test_blocks_that_share_a_row(backend, clusters):
    logits, options = 3 * normal(len(SETTINGS), LARGE), by_row(SETTINGS)
    np.testing.assert_array_equal(draw(backend, logits, **options), on_host(logits, **options))


def test_a_row_draws_the_same_anywhere(backend):
    logits, options = normal(9, SMALL), {"temperature": 0.75, "top_k": 30, "top_p": 0.875, "min_p": 0.125}
    seeds, positions, some = np.arange(9) * 7 - 20, np.arange(9) % 3, [7, 2, 2]
    together = draw(backend, logits, seeds, positions, **options)
    narrow = seeds[some].astype(np.int32), positions[some].astype(np.int32)
    np.testing.assert_array_equal(draw(backend, logits[some], *narrow, **by_row([options] * 3)), together[some])


def test_ties(backend):
    logits = np.full((24, SMALL), -np.inf, np.float32)
    logits[:, :4] = [1, 3, 3, 2]
    assert set(draw(backend, logits, temperature=0)) == {1}
    for options in ({"top_k": 1}, {"top_p": 0.1}, {"min_p": 1}, {"temperature": 1e-30}):
        assert set(draw(backend, logits, **options)) == {1, 2}


def test_extreme_logits_and_temperatures(backend):
    logits = np.full((5, SMALL), -3.4e38, np.float32)
    logits[:, 7], logits[:, 8] = 3.4e38, -np.inf
    settings = [{"temperature": t, "top_p": 0.9, "min_p": 0.1} for t in (0, 1e-45, 2e-38, 1, 1e30)]
    assert set(draw(backend, logits, **by_row(settings))) == {7}
    logits[:, 7:] = -np.inf
    assert draw(backend, logits, temperature=3e38).max() < 7


def test_the_luckiest_and_the_unluckiest_noise(backend):
    """In float32, 1 - u is 1 for the first, and 0 for the second."""
    (lucky_seed, lucky), (unlucky_seed, unlucky) = (19728, 809), (44325, 352)
    seeds = np.array([lucky_seed, lucky_seed, unlucky_seed])
    words = random_words(seeds, 0 * seeds, SMALL)
    assert words[0, lucky] < 100 and words[2, unlucky] > 2**32 - 100
    break_even = np.log(np.log1p(-(words[0, lucky] + 0.5) / 2**32) / np.log1p(-(words[0, 0] + 0.5) / 2**32))
    logits = np.full((3, SMALL), -np.inf, np.float32)
    logits[:2, 0], logits[:2, lucky], logits[2, unlucky] = 0, (break_even + 1e-3, break_even - 1e-3), 0
    assert draw(backend, logits, seeds).tolist() == [lucky, 0, unlucky]


def test_min_p_is_exact_where_logits_are_far_apart(backend):
    logits = np.full((4, SMALL), 2.0**24 + 2, np.float32)
    logits[:, 500] += 2
    assert set(draw(backend, logits, min_p=0.14)) == {500}  # the others have exp(-2), or 0.135
    assert set(draw(backend, logits, min_p=0.13)) != {500}


@pytest.mark.parametrize(("vocabulary", "token"), [(151936, 77777), (50257, 50256), (1, 0)])
def test_the_only_finite_logit_is_drawn(backend, emulate_hopper, vocabulary, token):
    settings = [{"temperature": 0}, {"top_p": 0.9}, {"top_k": 50}]
    logits = np.full((len(settings), vocabulary), -np.inf, np.float32)
    logits[:, token] = -1e30
    assert set(draw(backend, logits, **by_row(settings))) == {token}


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(("place", "value"), [(999, np.nan), (0, -np.nan), (500, np.inf), (slice(None), -np.inf)])
def test_a_bad_row_is_reported(backend, temperature, place, value):
    logits, out = normal(3, SMALL), backend.put(np.full(3, -1))
    expected = on_host(logits, temperature=temperature, top_k=5)
    logits[1, place] = value
    with pytest.raises(IndexError, match=f"logits holds {value} at row 1"):
        backend.run(SAMPLE, backend.put(logits), [0, 1, 2], [0, 0, 0], temperature=temperature, top_k=5, out=out)
    assert backend.get(out).tolist() == ([expected[0], 0, expected[2]] if backend.on_device else [-1] * 3)


BAD_OPTIONS = [
    *[("temperature", value) for value in (-0.5, np.inf, np.nan)],
    ("top_k", -1),
    *[(name, value) for name in ("top_p", "min_p") for value in (-0.5, 1.5, np.nan)],
]


@pytest.mark.parametrize(("name", "value"), BAD_OPTIONS)
def test_a_bad_option_is_reported(backend, name, value):
    logits, out = backend.put(normal(2, SMALL)), backend.put(np.full(2, -1))
    with pytest.raises(ValueError, match=f"{name} is {value}, but needs to be"):
        SAMPLE(logits, [0, 1], [0, 0], **{name: value})
    with pytest.raises(IndexError, match=f"{name} holds {value} at row 1"):
        backend.run(SAMPLE, logits, [0, 1], [0, 0], out=out, **{name: backend.put(by_row([{}, {name: value}])[name])})
    assert backend.get(out)[1] == (0 if backend.on_device else -1)


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (TypeError, "logits", np.zeros((2, 8))),
        (ValueError, "logits", np.zeros(8, np.float32)),
        (ValueError, "logits", np.zeros((2, 0), np.float32)),
        (ValueError, "logits", np.zeros((8, 2), np.float32).T),
        (TypeError, "seeds", 3),
        (TypeError, "seeds", np.zeros(2)),
        (ValueError, "positions", [0, 1, 2]),
        (TypeError, "temperature", None),
        (TypeError, "temperature", np.ones(2)),
        (TypeError, "top_k", 5.0),
        (TypeError, "top_k", np.ones(2, np.float32)),
        (ValueError, "top_k", 2**63),
        (ValueError, "top_p", np.ones(1, np.float32)),
        (TypeError, "min_p", True),
        (TypeError, "out", np.zeros(2, np.int32)),
        (ValueError, "out", np.zeros((2, 1), np.int64)),
    ],
)
def test_a_wrong_argument_is_named(error, name, value):
    with pytest.raises(error, match=f"^{name} "):
        SAMPLE(**{"logits": np.zeros((2, 8), np.float32), "seeds": [0, 1], "positions": [0, 0], name: value})


@pytest.mark.parametrize("rows", [1, 8191, 8192, 20001])
def test_each_line_of_the_grid_holds_whole_clusters(rows):
    logits, zeros = np.broadcast_to(np.empty(128256, np.float32), (rows, 128256)), np.zeros(rows, np.int32)
    plan = SAMPLE.plan(logits, zeros, zeros)
    assert plan.grid[0] % plan._cluster == 0
    assert plan.grid[0] * plan.grid[1] >= rows * plan._cluster > rows


@pytest.mark.gpu
@pytest.mark.parametrize("arch", [75, 90])
@pytest.mark.parametrize(("dtype", "vocabulary"), [(np.float32, 128256), (np.float16, 50257), (BFLOAT16, 262144)])
def test_real_vocabularies(gpu_backend, pretend, arch, dtype, vocabulary):
    pretend(gpu_backend, arch)
    logits = np.stack([spread(normal(vocabulary)) for spread in SPREADS.values() for _ in SETTINGS]).astype(dtype)
    options = by_row(SETTINGS * len(SPREADS))
    np.testing.assert_array_equal(draw(gpu_backend, logits, **options), on_host(logits, **options))


def test_top_k_leaves_out_the_zeros_below_it(backend):
    """The selection may stop at a subnormal threshold, which a GPU would take for 0."""
    logits = np.zeros((8, SMALL), np.float32)
    logits[:, :100] = 2e-38
    logits[:, 0] = 1e38
    assert draw(backend, logits, temperature=3e38, top_k=100).max() < 100
