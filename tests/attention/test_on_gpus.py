"""What only a real GPU shows of attention: real sizes, graphs, and compute-sanitizer."""

import numpy as np
import pytest
import samples
from attention_oracle import Case, assert_close, attend
from backends import CuPy
from latent_oracle import Sparse
from sanitizer import VERDICTS, assert_is_clean, needs_sanitizer, tight_backend
from schedules import WAYS, force

import cuops
from cuops._runtime.device import get_device

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    "lengths",
    [[(1, 9000)], [(1, 5 + 37 * i) for i in range(70)], [(4, 1500)] * 3, [(1, 3000), (130, 2100), (1, 17), (5, 1300)]],
    ids=["one", "ragged", "speculative", "mixed"],
)
def test_model_sized_batches(lengths, fp8):
    backend = CuPy()
    case = Case(lengths, (8, 2), (128, 128), "bfloat16", 16, (fp8, fp8), padding=2, sinks=True)
    if get_device(0).gpu.arch < 80:
        pytest.skip("bfloat16 needs sm_80")
    case.check(backend)
    case.check(backend, max_query_len=1)
    assert len({case.run(backend)[0].tobytes() for _ in range(5)}) == 1


def test_long_prefill_equals_pytorchs():
    torch = pytest.importorskip("torch")
    query, key, value = (torch.randn(2, 5000, heads, 128, device="cuda").half() for heads in (8, 2, 2))
    heads_first = [tensor.float().transpose(1, 2) for tensor in (query, key, value)]
    expected = torch.nn.functional.scaled_dot_product_attention(
        *heads_first, is_causal=True, enable_gqa=True
    ).transpose(1, 2)
    error = (cuops.Attention(causal=True)(query, key, value) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.max() < 2e-3


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_prefill_of_131072_tokens(portable, masked):
    """Sampled rows against float64, in memory that is linear in tokens."""
    torch, tokens = pytest.importorskip("torch"), 131072
    arrays = [torch.randn(tokens, heads, 128, device="cuda").half() for heads in (2, 1, 1)]
    mask = [cuops.AttnMaskQ()(*[torch.tensor([0, tokens], device="cuda")] * 2)] if masked else []
    op = cuops.MaskedAttention(portable=portable) if masked else cuops.Attention(causal=True, portable=portable)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = op(*arrays, *mask, return_lse=True)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * results[0].nbytes
    query, key, value, *results = (array.cpu().numpy() for array in (*arrays, *results))
    for row in (0, 127, 128, 65535, 65536, 100_001, tokens - 1):
        expected = attend(query[row : row + 1], key[: row + 1], value[: row + 1])
        assert_close([array[row : row + 1] for array in results], expected, "float16")


def test_graph_replay_with_other_lengths_over_dirty_scratch(gpu_backend):
    case = Case([(1, 2500), (0, 0), (40, 1400), (1, 0), (3, 700)], (8, 2), (64, 64), page_size=16, padding=4)
    with gpu_backend.side_stream():
        arrays = case.put(gpu_backend)
        real = {name: arrays[name] for name in ("seq_lens", "cu_seqlens_q", "query")}
        short = {"seq_lens": np.int32([0] * 5), "cu_seqlens_q": np.int32([0, 1, 2, 3, 4, 5]), "query": case.query}
        arrays |= {name: gpu_backend.put(array) for name, array in short.items()}
        gpu_backend.run(case.op.warm_up, **arrays, return_lse=True)
        results, replay = gpu_backend.capture(lambda: case.op(**arrays, return_lse=True))
        replay()
        assert not gpu_backend.get(results[0]).any()

        for name in ("seq_lens", "cu_seqlens_q"):
            gpu_backend.copy(arrays[name], real[name])
        gpu_backend.copy(arrays["query"], gpu_backend.put(np.full_like(case.query, np.nan)))
        replay()  # leaves NaN in the partials
        gpu_backend.copy(arrays["query"], real["query"])
        replay()
        assert_close([gpu_backend.get(array) for array in results], case.expected, "float16")


def test_lengths_and_pages_that_the_previous_kernel_writes():
    """Decode looks at them before its wait, and must not keep what it saw."""
    backend, case = CuPy(), Case([(1, 900), (1, 40)], (8, 2), (64, 64), page_size=16, offsets=False)
    arrays, copy = case.put(backend), cuops.MergePrefillDecode(1, 1)
    names = ("seq_lens", "block_table")
    real = [backend.put(case.arrays[name].reshape(-1, 1)) for name in names]
    zeros = [backend.put(np.zeros_like(case.arrays[name]).reshape(-1, 1)) for name in names]
    vectors = [[backend.put(np.int32([value])) for value in (0, 1, len(array), 0)] for array in real]

    def step():
        for sources in (zeros, real):
            for name, source, lengths in zip(names, sources, vectors, strict=True):
                copy(arrays[name].reshape(-1, 1), source, *lengths)
            results = case.op(**arrays, return_lse=True)
        return results

    backend.run(step)
    backend.stall()
    for results in [step() for _ in range(20)]:
        assert_close([backend.get(array) for array in results], case.expected, "float16")


def exercise(way):
    """Both loops and shapes, on arrays of their exact sizes."""
    backend = tight_backend()
    get_device(0).gpu = samples.gpu(min(get_device(0).gpu.arch, 90), 4)
    lengths = [(1, 300), (0, 9), (37, 37), (3, 1), (70, 1100)]
    force(pytest.MonkeyPatch(), way)
    Case(lengths, (4, 2), (72, 40), page_size=3, fp8=(True, False), padding=2, sinks=True, tree=3).check(backend)
    Case(lengths, (2, 1), (128, 128)).check(backend)
    Case(lengths, (2, 1), (64, 64), page_size=16).check(backend)
    Case(lengths, (2, 1), (64, 64), settings={"portable": True}).check(backend)
    Case([(600, 600), (9, 4000)], (2, 1), (64, 64), page_size=16).check(backend)
    placed = samples.make("masked_attention", 1100).on(backend)
    placed.check(backend.run(placed), backend.get)
    print("all ran")


def exercise_teams():
    """Each loop that has them."""
    backend = tight_backend()
    force(pytest.MonkeyPatch(), "teams")
    Case([(1, 300), (1, 0)], (8, 2), (72, 40), page_size=3, offsets=False, sinks=True).check(backend)
    Case([(9, 700), (2, 5)], (7, 1), (64, 64), page_size=16, options={"max_query_len": 9}).check(backend)
    for heads in (3, 17):
        Sparse(3, (131,), kind="v4", heads=heads, sizes=(512, 128), page_size=2).check(backend)
    print("all ran")


@needs_sanitizer
@pytest.mark.parametrize("tool", VERDICTS)
@pytest.mark.parametrize("way", WAYS)
def test_sanitizer_is_clean(tool, way):
    assert_is_clean(tool, "test_on_gpus", "exercise_teams()" if way == "teams" else f"exercise({way!r})")
