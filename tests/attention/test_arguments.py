"""What the attention ops refuse, and what their plans hold to."""

import tracemalloc

import numpy as np
import pytest
import samples
from backends import FP8

from cuops import Attention, PagedAttention
from cuops._core.plannable import _checked
from cuops._runtime.plan import scratch_of


def zeros(*shape, dtype="float16"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        *[({"window": window}, ValueError) for window in (0, -1, (-2, 0))],
        *[({"window": window}, TypeError) for window in (1.5, (1, 2, 3), (1, None))],
        *[({"softcap": softcap}, ValueError) for softcap in (0, -1, np.inf, 1e38)],
        ({"scale": np.nan}, ValueError),
        *[({name: 1}, TypeError) for name in ("causal", "batch_invariant", "portable")],
    ],
)
def test_bad_settings(settings, error):
    with pytest.raises(error, match=next(iter(settings))):
        PagedAttention(**settings)


def test_causal_has_no_default_without_pages():
    with pytest.raises(TypeError, match="causal"):
        Attention()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("attention", {"query": zeros(5, 2, 32)}),
        ("attention", {"query": zeros(5, 3, 64), "key": zeros(5, 2, 64), "value": zeros(5, 2, 64)}),
        ("attention", {"value": zeros(4, 1, 64)}),
        ("attention", {"value": zeros(5, 1, 12)}),
        ("attention", {"value": zeros(5, 1, 520)}),
        ("attention", {"key": zeros(5, 0, 64)}),
        ("attention", {"query": zeros(5, 0, 64)}),
        ("attention", {"cu_seqlens_k": [0, 5]}),
        ("attention", {"cu_seqlens_k": [0, 5], "cu_seqlens_q": None}),
        ("attention", {"cu_seqlens_q": []}),
        ("attention", {"sinks": zeros(1)}),
        ("attention", {"out": zeros(5, 2, 32)}),
        ("paged_decode", {"seq_lens": [1]}),
        ("paged_decode", {"block_table": [[0]] * 6, "seq_lens": [1] * 6}),
        ("paged_decode", {"cu_seqlens_q": [0, 5]}),
        ("paged_decode", {"key_cache": zeros(9, 0, 1, 64), "value_cache": zeros(9, 0, 1, 64)}),
        ("paged_decode", {"value_cache": zeros(9, 8, 1, 64)}),
        ("paged_decode", {"k_scale": 0.5}),
        ("paged_decode", {"tree_mask": zeros(4, 2, dtype=bool)}),
        ("paged_decode", {"max_query_len": -1}),
        ("paged_mixed_fp8", {"v_scale": zeros(2, dtype="float32")}),
        ("paged_slots", {"page_size": 0}),
        ("paged_slots", {"token_num": 4}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_bad_shapes_and_numbers(name, change):
    with pytest.raises(ValueError, match=next(iter(change))):
        samples.make(name).replace(**change)()


def test_tree_mask_needs_the_causal_rule():
    with pytest.raises(ValueError, match=r"tree_mask .* causal"):
        samples.make("paged_decode").replace(tree_mask=zeros(5, 2, dtype=bool))(PagedAttention(causal=False))


@pytest.mark.parametrize("arch", [75, 80, 86, 90, 120])
@pytest.mark.parametrize("heads", [(1, 1), (32, 8), (128, 1), (256, 256)])
def test_plans_fit_shared_memory_and_bound_their_scratch(arch, heads):
    for size, value_size, dtype in [
        (8, 8, FP8),
        (128, 128, "float16"),
        (192, 128, FP8),
        (256, 256, "float16"),
        (512, 512, "float16"),
        (512, 264, FP8),
    ]:
        caches = [np.empty((1, 16, heads[1], each), dtype) for each in (size, value_size)]
        for tokens, sequences in ((1, 1), (40, 3), (600, 500)):
            indices = np.empty((sequences, 2**16), np.int32), [0] * sequences, [0] * (sequences + 1)
            query = np.empty((tokens, heads[0], size), "float16")
            plans = _checked(PagedAttention(), (query, *caches, *indices), {}).job.plans(samples.gpu(arch))
            assert max(plan._shared_bytes for plan in plans) <= samples.gpu(arch).shared_bytes
            assert sum(layout.size * layout.itemsize for layout in scratch_of(plans)) <= 64 * 2**20


def test_memory_on_the_host_does_not_grow_with_queries_times_keys():
    query = np.ones((4096, 1, 8), np.float32)
    tracemalloc.start()
    try:
        Attention(causal=False)(query, query, query)
        assert tracemalloc.get_traced_memory()[1] < 24 * 2**20  # all scores would take 64 MiB
    finally:
        tracemalloc.stop()
