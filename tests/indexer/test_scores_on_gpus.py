"""What only a real GPU shows of IndexScores and Indexer: real sizes, graphs, DeepGEMM, and compute-sanitizer."""

import numpy as np
import pytest
import samples
from backends import CuPy, Torch
from index_oracle import IndexBatch, scores_of
from numpy.testing import assert_array_equal
from sanitizer import VERDICTS, assert_is_clean, needs_sanitizer, tight_backend

import cuops
from cuops._core.specialise import forget_calls
from cuops._runtime.device import get_device
from cuops.compat import deep_gemm

pytestmark = pytest.mark.gpu
on_both_kernels = pytest.mark.parametrize("portable", [False, True])


@on_both_kernels
@pytest.mark.parametrize("queries", [None, [1, 2, 700, 5]])
def test_model_sized_batches_again_and_again(portable, queries):
    backend, batch = CuPy(), IndexBatch([131072, 20000, 3000, 9000], queries)
    op, arguments = cuops.IndexScores(portable=portable), batch.arguments(backend)
    expected = op(batch.query, batch.weights, batch.cache, batch.table, *map(backend.get, arguments[4:]))
    for _ in range(3):
        assert_array_equal(backend.get(backend.run(op, *arguments)), expected)


@on_both_kernels
def test_a_row_has_the_same_bits_in_a_decode_and_in_a_prefill(portable):
    backend, batch = CuPy(), IndexBatch([5000], [11], real=True)
    op, (query, weights, *keys, offsets) = cuops.IndexScores(portable=portable), batch.arguments(backend)
    assert_array_equal(op(query, weights, *keys, offsets)[-1:].get(), op(query[-1:], weights[-1:], *keys).get())


@on_both_kernels
def test_scores_past_2_to_the_31_and_a_page_past_4_gib(portable):
    torch, batch = pytest.importorskip("torch"), IndexBatch([513], [513], heads=32)
    query, weights, pages, table, *lengths = batch.arguments(Torch())
    cache = torch.empty(len(pages), 2**29, dtype=torch.uint8, device="cuda")[:, : 64 * 132].unflatten(1, (64, 132))
    table = torch.nn.functional.pad(table, (0, 2**16 - table.shape[1]))
    scores = cuops.IndexScores(portable=portable)(query, weights, cache.copy_(pages), table, *lengths)
    assert_array_equal(scores[:, : batch.columns].cpu(), batch.scores())
    assert scores[-1, 513:].isneginf().all()


def test_indexer_in_many_passes_stays_within_its_scratch():
    torch, batch = pytest.importorskip("torch"), IndexBatch([40, 700], [1, 300], heads=32)
    query, weights, cache, table, *lengths = batch.arguments(Torch())
    table = torch.nn.functional.pad(table, (0, 2**14 - table.shape[1]))
    out = torch.empty(301, 64, dtype=torch.int32, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    cuops.Indexer(64)(query, weights, cache, table, *lengths, out=out)
    assert 2**27 < torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 2**28
    assert_array_equal(out.cpu(), batch.choice(64))


def test_graph_replays_with_another_mix_of_sequences(gpu_backend):
    batch, op = IndexBatch([900, 70, 300], [1, 20, 2], heads=32), cuops.Indexer(64)
    with gpu_backend.side_stream():
        *arrays, lengths, offsets = batch.arguments(gpu_backend)
        others = [gpu_backend.put(np.int32(values)) for values in ([23, 0, 0], [0, 23, 23, 23])]
        gpu_backend.run(op.warm_up, *arrays, *others)
        chosen, replay = gpu_backend.capture(lambda: op(*arrays, *others))
        replay()
        assert (gpu_backend.get(chosen) >= 0).sum(1).tolist() == list(range(1, 24))
        gpu_backend.copy(others[0], lengths), gpu_backend.copy(others[1], offsets)
        replay()
        assert_array_equal(gpu_backend.get(chosen), batch.choice(64))


def assert_agree(ours, theirs, seen):
    ours, theirs = ours.cpu().numpy()[seen], theirs.cpu().numpy()[seen]
    assert np.linalg.norm(ours - theirs) < 5e-4 * np.linalg.norm(theirs)


def test_deep_gemm_gives_the_same_over_pages():
    upstream, batch = pytest.importorskip("deep_gemm"), IndexBatch([5000, 64, 777], [2] * 3, real=True)
    query, weights, cache, table, lengths, offsets = batch.arguments(backend := Torch())
    ends = backend.put(np.int32([position + 1 for _, position in batch.rows]).reshape(3, 2))
    plan = upstream.get_paged_mqa_logits_metadata(ends, 64, get_device(0).gpu.multiprocessors)
    arguments = query.view(3, 2, 64, 128), cache[:, :, None], weights, ends, table.clamp(min=0), plan, batch.columns
    theirs, seen = upstream.fp8_paged_mqa_logits(*arguments), np.isfinite(batch.scores())
    assert_agree(deep_gemm.fp8_paged_mqa_logits(*arguments), theirs, seen)
    assert_agree(cuops.IndexScores()(query, weights, cache, table, lengths, offsets), theirs, seen)


def test_deep_gemm_gives_the_same_over_packed_keys():
    upstream, batch, put = pytest.importorskip("deep_gemm"), IndexBatch([1001], [50], real=True), Torch().put
    starts, ends = np.int32([np.arange(50) // 20 * 301, np.arange(952, 1002)])
    arguments = put(batch.query), (put(batch.keys[0]), put(batch.scales[0])), put(batch.weights), put(starts), put(ends)
    ours, seen = (
        deep_gemm.fp8_mqa_logits(*arguments),
        (starts[:, None] <= np.arange(1001)) & (np.arange(1001) < ends[:, None]),
    )
    assert_agree(ours, upstream.fp8_mqa_logits(*arguments, False), seen)


def exercise():
    """Both kernels, on pages and on packed keys, on arrays of their exact sizes."""
    backend = tight_backend()
    for arch in {min(get_device(0).gpu.arch, most) for most in (80, 90)}:
        get_device(0).gpu = samples.gpu(arch, 2)
        forget_calls()
        for queries in (None, [1, 0, 15, 3]):
            batch = IndexBatch([2300, 9, 700, 2], queries, heads=40, page_size=16, padding=1)
            assert_array_equal(backend.run(cuops.IndexScores(), *batch.arguments(backend)).get(), batch.scores())
        query, weights, keys, scales = batch.query[:1], batch.weights[:1], batch.keys[1], batch.scales[1]
        kv, ranges = (backend.put(keys), backend.put(scales)), ([0], [9])
        logits = backend.run(deep_gemm.fp8_mqa_logits, backend.put(query), kv, backend.put(weights), *ranges)
        assert_array_equal(logits.get()[0], scores_of(query[0], weights[0], keys, scales))
    print("all ran")


@needs_sanitizer
@pytest.mark.parametrize("tool", VERDICTS)
def test_sanitizer_is_clean(tool):
    assert_is_clean(tool, "test_scores_on_gpus", "exercise()")
