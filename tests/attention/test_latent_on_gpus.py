"""What only a real GPU shows of latent attention: real sizes, graphs, and compute-sanitizer."""

import numpy as np
import pytest
import samples
from attention_oracle import assert_close
from backends import CuPy
from latent_oracle import Dense, Sparse
from sanitizer import VERDICTS, assert_is_clean, needs_sanitizer, tight_backend

import cuops
from cuops._runtime.device import get_device

pytestmark = pytest.mark.gpu
FULL = {"sizes": (576, 512), "dtype": "bfloat16", "page_size": 64}


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("kind", ["dense", "v32", "v4"])
def test_model_sized_batches(kind, heads):
    if kind == "dense":
        case = Dense([(1, 3000), (1, 17), (2, 700)], heads=heads, **FULL)
    else:
        case = Sparse(4, (2048,) if kind == "v32" else (128, 512), kind=kind, heads=heads, sinks=True, **FULL)
    case.check(backend := CuPy())
    assert len({case.run(backend)[0].tobytes() for _ in range(5)}) == 1


@pytest.mark.parametrize("heads", [2, 17])
def test_many_tokens_and_a_page_past_4_gib(heads):
    torch, tokens = pytest.importorskip("torch"), 65537
    cache = torch.empty(4100, 2**20, dtype=torch.uint8, device="cuda")[:, : 2 * 584].unflatten(1, (2, 584))
    rows = torch.arange(1, 5, device="cuda").bfloat16()[:, None].repeat(1, 512)
    places = torch.tensor([0, 4097, 8192, 8199], device="cuda")
    cuops.LatentAppend()(rows, cache, places)
    choice, query = torch.arange(tokens, device="cuda") % 4, rows.new_zeros(1, heads, 512).expand(tokens, -1, -1)
    out = cuops.SparseAttention(1.0, value_size=128)(query, cache, places[choice, None])
    assert (out == 1 + choice[:, None, None]).all()
    lengths = 1 - choice % 2
    out = cuops.LatentAttention(1.0, value_size=128)(query, cache, places[choice, None] // 2, lengths)
    assert (out == ((1 + choice) * lengths)[:, None, None]).all()


@pytest.mark.parametrize("heads", [4, 20])
def test_graph_replay_with_other_lengths_over_dirty_scratch(gpu_backend, heads):
    case = Dense([(1, 2500), (1, 0), (1, 700)], offsets=False, heads=heads, sizes=(160, 128))
    with gpu_backend.side_stream():
        arrays = case.put(gpu_backend) | {"query": gpu_backend.put(np.full_like(case.query, np.nan))}
        real, arrays["seq_lens"] = arrays["seq_lens"], gpu_backend.put(np.int32([0, 0, 0]))
        gpu_backend.run(case.op.warm_up, **arrays, return_lse=True)
        results, replay = gpu_backend.capture(lambda: case.op(**arrays, return_lse=True))
        replay()
        assert not gpu_backend.get(results[0]).any()
        gpu_backend.copy(arrays["seq_lens"], real)
        replay()  # leaves NaN in the pieces
        gpu_backend.copy(arrays["query"], gpu_backend.put(case.query))
        replay()
        assert_close([gpu_backend.get(array) for array in results], case.expected, "float16")


def exercise():
    """Both loops, on pages and on lists, on arrays of their exact sizes."""
    backend = tight_backend()
    get_device(0).gpu = samples.gpu(min(get_device(0).gpu.arch, 90), 4)
    for heads in (3, 17):
        Dense([(1, 300), (0, 9), (3, 70)], heads=heads, sizes=(160, 128), page_size=3, padding=1).check(backend)
        Sparse(3, (70, 131), (True, False), kind="v32", heads=heads, sizes=(576, 128), page_size=2).check(backend)
        Sparse(3, (131,), kind="v4", heads=heads, sizes=(512, 128), page_size=2).check(backend)
    print("all ran")


@needs_sanitizer
@pytest.mark.parametrize("tool", VERDICTS)
def test_sanitizer_is_clean(tool):
    assert_is_clean(tool, "test_latent_on_gpus", "exercise()")
