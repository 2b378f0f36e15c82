"""What only a real GPU shows of IndexAppend and Compressor: real sizes, graphs, the sanitizer, and vLLM's bytes."""

import numpy as np
import pytest
import samples
from backends import CuPy, assert_same_bits
from compressor_oracle import Case
from sanitizer import VERDICTS, assert_is_clean, needs_sanitizer, tight_backend

import cuops
from cuops.compat import vllm

pytestmark = pytest.mark.gpu
V4 = [{"size": 512}, {"size": 128, "dtype": "float32"}, {"ratio": 128, "size": 512, "groups": 1}]


@pytest.mark.parametrize("options", V4, ids=str)
def test_model_sized_batches(options):
    case = Case([(700, 700), *[(1, 120 + i) for i in range(40)], (3, 257), (301, 1000)], page_size=64, **options)
    case.check(backend := CuPy())
    assert len({case.run(backend).tobytes() for _ in range(3)}) == 1


@pytest.mark.parametrize("ratio", [4, 128])
def test_many_decodes_and_a_page_past_4_gib(ratio):
    torch, tokens = pytest.importorskip("torch"), 70001
    cache = torch.empty(3, 2**30 + 8, dtype=torch.bfloat16, device="cuda")[:, : ratio * 512].unflatten(1, (ratio, 512))
    cache[0], cache[1], cache[2] = 3, 0, -5
    pages, lengths = torch.arange(tokens, device="cuda") % 3, ratio - torch.arange(tokens, device="cuda") % 2
    ones = torch.ones(ratio, 512, device="cuda")
    weights = {"bias": ones, "norm_weight": ones[0], "cos_sin_cache": ones[:, :0]}
    keys = cuops.Compressor(ratio)(cache, cache, pages[:, None], lengths, **weights)
    assert (keys == ((1 - pages) * (lengths == ratio))[:, None]).all()


def test_graph_replay_with_other_lengths_and_offsets(gpu_backend):
    case = Case([(9, 12), (1, 8), (6, 6)], padding=3)
    with gpu_backend.side_stream():
        arrays = {name: gpu_backend.put(array) for name, array in case.arrays().items()}
        real = {name: arrays[name] for name in ("seq_lens", "cu_seqlens_q")}
        arrays |= {"seq_lens": gpu_backend.put(np.zeros(3, "i4")), "cu_seqlens_q": gpu_backend.put(np.zeros(4, "i4"))}
        gpu_backend.run(case.op.warm_up, **arrays, token_num=19)
        keys, replay = gpu_backend.capture(lambda: case.op(**arrays, token_num=19))
        replay()
        assert not gpu_backend.get(keys).any()
        for name, array in real.items():
            gpu_backend.copy(arrays[name], array)
        replay()
        assert_same_bits(gpu_backend.get(keys), case.run(gpu_backend))


@pytest.mark.parametrize("scale_format", ["ue8m0", "fp8"])
def test_bytes_are_vllms(scale_format):
    """Of float16 keys, vLLM takes the largest of the bit patterns for the largest value."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("vllm._C_stable_libtorch")
    torch.manual_seed(0)
    keys = torch.randn(4096, 128, device="cuda") * 2.0 ** torch.randint(-24, 12, (4096, 1), device="cuda")
    keys, slots = keys.bfloat16(), torch.randperm(80 * 64, device="cuda")[:4096]
    keys[0], slots[1] = 0, -1
    table, offsets = torch.randperm(80, device="cuda").int().view(4, 20), torch.tensor([0, 1280, 1281, 1500, 2000])
    results = []
    for ops in (vllm, torch.ops._C_cache_ops):
        shapes = (80, 64, 132), (2000, 128), (2000, 4)
        results.append([torch.zeros(shape, dtype=torch.uint8, device="cuda") for shape in shapes])
        ops.indexer_k_quant_and_cache(keys, results[-1][0], slots, 128, scale_format)
        ops.cp_gather_indexer_k_quant_cache(*results[-1], table, offsets.int().cuda())
    assert [torch.equal(*pair) for pair in zip(*results, strict=True)] == [True] * 3


def exercise():
    """Short and long windows, and bad indices, on arrays of their exact sizes."""
    backend = tight_backend()
    for options in (*V4, {"ratio": 11, "size": 150, "rotary": 6, "page_size": 5}):
        case = Case([(130, 130), (0, 5), (1, 256), (3, 2)], padding=2, **options)
        case.check(backend)
        for bad in ({"block_table": case.table * 99}, {"cu_seqlens_q": np.int32([5, -9, 999, 3, 140])}):
            with pytest.raises(IndexError):
                case.run(backend, **bad)
    for name in ("index_append", "index_gather"):
        placed = samples.make(name, 37).on(backend)
        placed.check(backend.run(placed), backend.get)
    print("all ran")


@needs_sanitizer
@pytest.mark.parametrize("tool", VERDICTS)
def test_sanitizer_is_clean(tool):
    assert_is_clean(tool, "test_compressor_on_gpus", "exercise()")
