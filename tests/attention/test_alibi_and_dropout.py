"""What the variants of test_attention.py and test_backward.py leave out: small values, the mask, and bad arguments."""

import numpy as np
import pytest
from backends import assert_same_bits

import cuops


def mask_of(chance, seed, queries=512, sequences=1, heads=1):
    """`[B, H, query, key]`, through the op: with equal scores, values that are the identity give the probabilities."""
    query = np.zeros((sequences, queries, heads, 8), np.float32)
    key, value = (
        np.tile(array[:, None], (sequences, 1, 1, 1)) for array in (np.zeros((512, 8), "f4"), np.eye(512, dtype="f4"))
    )
    out = cuops.Attention(causal=False, dropout=chance)(query, key, value, seed=seed).swapaxes(1, 2)
    np.testing.assert_allclose(out[out != 0], 1 / 512 / (1 - chance), rtol=1e-6)
    return out == 0


def test_bias_comes_after_the_softcap(backend):
    """Scores of 0 and 100, capped to 0 and 1, at distances of 1 and 0."""
    query, key, value = np.zeros((3, 2, 1, 8), np.float16)
    query[:, 0, 0], key[1, 0, 0], value[1] = 10, 10, 1
    op = cuops.Attention(causal=True, scale=1.0, softcap=1.0)
    arrays = map(backend.put, (query[:1], key, value))
    out, lse = backend.run(op, *arrays, alibi_slopes=backend.put(np.float32([2])), return_lse=True)
    np.testing.assert_allclose(backend.get(out), 1 / (1 + np.exp(-3)), rtol=1e-3)
    np.testing.assert_allclose(backend.get(lse), np.logaddexp(-2, 1), rtol=1e-5)


@pytest.mark.parametrize("chance", [0.001, 0.1, 0.5, 0.9])
def test_mask_has_the_chance_and_no_pattern(chance):
    """Each statistic is in standard deviations. The largest of 260,000 normal numbers is about 4.6."""
    z = (mask_of(chance, 0)[0, 0] - chance) / np.sqrt(chance * (1 - chance))
    assert abs(z.mean()) * 512 < 4
    assert all(0.85 < z.sum(axis).std() / np.sqrt(512) < 1.15 for axis in (0, 1))
    power = abs(np.fft.rfft2(z)) ** 2 / z.size
    assert power.max() < 20  # a period of any length and direction
    if chance > 0.01:
        assert all(abs(np.triu(a @ a.T, 1)).max() / np.sqrt(512) < 7 for a in (z, z.T))  # two alike queries or keys


def test_seeds_sequences_and_heads_have_masks_of_their_own():
    seeds = 0, 1, 2**32, -1
    masks = np.reshape([mask_of(0.5, seed, 16, 2, 2) for seed in seeds], (16, -1)) * 2.0 - 1
    assert abs(np.triu(masks @ masks.T, 1)).max() / np.sqrt(masks.shape[1]) < 4.5


def test_seed_is_a_number_or_an_array_and_leaves_the_lse_alone(backend):
    heads = [backend.put(array) for array in np.random.default_rng(0).standard_normal((3, 9, 2, 64)).astype("f2")]
    op, seeds = cuops.Attention(causal=False, dropout=0.25), (-5, backend.put(np.int64([[-5]])), 6)
    first, same, other = ([backend.get(a) for a in backend.run(op, *heads, seed=s, return_lse=True)] for s in seeds)
    assert_same_bits(same[0], first[0])
    assert_same_bits(other[1], first[1])
    assert (other[0] != first[0]).any(axis=-1).mean() > 0.8
    lse = cuops.Attention(causal=False)(*map(backend.get, heads), return_lse=True)[1]
    np.testing.assert_allclose(first[1], lse, rtol=1e-5)


def test_autograd_eager_and_compiled():
    torch = pytest.importorskip("torch")
    heads = torch.randn(3, 2, 4, 2, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    op, slopes = cuops.Attention(causal=True, dropout=0.4), torch.tensor([0.5, 0.1])

    def attend(heads, seed=3):
        return op(*heads.unbind(), alibi_slopes=slopes, seed=seed)

    assert torch.autograd.gradcheck(attend, heads, atol=1e-6, fast_mode=True)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for seed in (3, 4, torch.tensor([5])):
        torch.testing.assert_close(
            *[torch.autograd.grad(f(heads, seed).square().sum(), heads) for f in (compiled, attend)]
        )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "needs a seed"),
        ({"seed": 2**63}, ValueError, "^seed is"),
        ({"seed": 0.5}, TypeError, "^seed is"),
        ({"seed": np.int32([1])}, TypeError, "^seed has dtype"),
        ({"seed": np.int64([1, 2])}, ValueError, "^seed has shape"),
        ({"seed": 1, "alibi_slopes": np.ones(2)}, TypeError, "^alibi_slopes has dtype"),
        ({"seed": 1, "alibi_slopes": np.ones((2, 2), "f4")}, ValueError, r"^alibi_slopes .* \[2\] or \[3, 2\]"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        cuops.Attention(causal=True, dropout=0.1)(*np.zeros((3, 3, 4, 2, 8)), **options)


@pytest.mark.parametrize("chance", [-0.1, 1.0, np.nan])
def test_bad_chance(chance):
    with pytest.raises(ValueError, match=r"^dropout is"):
        cuops.Attention(causal=True, dropout=chance)


def test_no_alibi_under_a_tree_mask():
    query, cache, options = np.zeros((1, 1, 8)), np.zeros((1, 4, 1, 8)), {"alibi_slopes": np.ones(1, "f4")}
    with pytest.raises(ValueError, match="alibi_slopes"):
        cuops.PagedAttention()(query, cache, cache, [[0]], [1], tree_mask=np.ones((1, 1), bool), **options)
