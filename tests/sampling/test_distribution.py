"""How often each token is drawn. The emulator is too slow for so many draws, and agrees with NumPy on each one."""

import numpy as np
import pytest
import sampler_oracle as oracle

import cuops

SAMPLE, DRAWS = cuops.Sampler(), 20000
pytestmark = pytest.mark.parametrize("backend", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)], indirect=True)


@pytest.fixture
def draws(backend):
    """Tokens from one row of logits, by default with a seed for each."""

    def draws(row, seeds=None, positions=None, **options):
        seeds = np.arange(DRAWS) if seeds is None else seeds
        positions = np.zeros_like(seeds) if positions is None else positions
        row = np.float32(row)
        backend.write(buffer := backend.buffer(row.nbytes), 0, row.view(np.uint8))
        logits = backend.view(buffer, row.dtype, (len(seeds), row.size), (0, 1), 0)
        return backend.get(backend.run(SAMPLE, logits, backend.put(seeds), backend.put(positions), **options))

    return draws


def assert_distribution(tokens, probabilities):
    """No token of probability 0, and Pearson's statistic within five standard deviations of its mean."""
    expected = np.asarray(probabilities, np.float64) * len(tokens)
    counts, possible = np.bincount(tokens, minlength=len(expected)), expected > 0
    assert not counts[~possible].any()
    freedom = possible.sum() - 1
    assert ((counts - expected)[possible] ** 2 / expected[possible]).sum() <= freedom + 5 * np.sqrt(2 * freedom)


def test_known_shares(draws):
    assert_distribution(draws(np.log([0.5, 0.3, 0.15, 0.05]), top_p=0.7), [0.625, 0.375, 0, 0])
    assert_distribution(draws([1, 3, 3, 2], top_k=1), [0, 0.5, 0.5, 0])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (0.7, 0, 1, 0),
        (1, 10, 1, 0),
        (1, 0, 0.6, 0),
        (1.3, 0, 1, 0.2),
        (0.8, 12, 0.8, 0),
        (2, 50, 0.7, 0.4),
        (0.5, 0, 0.85, 0.03),
    ],
)
def test_transformers_has_the_same_distribution(draws, temperature, top_k, top_p, min_p):
    torch, warpers = pytest.importorskip("torch"), pytest.importorskip("transformers.generation.logits_process")
    logits = np.random.default_rng(1).standard_normal(64, np.float32)
    scores = warpers.TemperatureLogitsWarper(float(temperature))(None, torch.tensor(logits)[None])
    scores = warpers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    scores = warpers.MinPLogitsWarper(min_p)(None, warpers.TopPLogitsWarper(top_p)(None, scores))
    theirs = scores.softmax(1)[0].numpy()

    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    defined = oracle.probabilities(logits, **options)
    np.testing.assert_allclose([defined.get(token, 0) for token in range(64)], theirs, rtol=1e-5)
    assert_distribution(draws(logits, **options), theirs)


@pytest.mark.parametrize("step", [1, 2**32])
def test_neighbouring_seeds_and_positions_are_independent(draws, step):
    count, zeros, row = step * np.arange(DRAWS), np.zeros(DRAWS, np.int64), np.zeros(6)
    by_seed, by_position = draws(row, count, zeros), draws(row, zeros, count)
    for first, second in (by_seed.reshape(-1, 2).T, by_position.reshape(-1, 2).T, (by_seed, by_position)):
        assert_distribution(6 * first + second, np.full(36, 1 / 36))


def test_a_long_tail_has_its_share(backend, draws):
    """The tail's share is 5.4e-4. A GPU counts its draws; NumPy is too slow for that, and takes a shorter tail."""
    size, depth, count = (262144, 20, 400000) if backend.on_device else (1024, 10, 3000)
    logits, tail = np.full(size, -depth), (size - 1) * np.exp(-depth)
    logits[0] = 0
    assert_distribution(draws(logits, np.arange(count)).clip(0, 1), np.array([1, tail]) / (1 + tail))
