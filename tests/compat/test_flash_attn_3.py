"""FlashAttention-3's functions, against float64. The LSE of a row without keys is -inf."""

import numpy as np
import pytest
from attention_oracle import Case, attend
from test_flash_attn import check, normal, stacked

from cuops.compat import flash_attn_3 as fa3


def joined(results):
    return [np.concatenate(arrays) for arrays in zip(*results, strict=True)]


def test_batch_with_values_of_another_size():
    q, k, v = normal(2, 9, 4, 32), normal(2, 7, 2, 32), normal(2, 7, 2, 16)
    results = fa3.flash_attn_func(q, k, v, 0.3, True, window_size=(4, 0), softcap=3.0, return_attn_probs=True)
    rules = {"scale": 0.3, "window": (4, 0), "softcap": 3.0}
    check(results, stacked(attend(*each, **rules) for each in zip(q, k, v, strict=True)), -np.inf)


def test_sequences_that_use_a_part_of_their_rows(backend):
    (q, k, v), offsets = normal(3, 12, 2, 32), np.int32([0, 5, 12])
    q[3:5] = k[4:5] = v[4:5] = k[7:] = v[7:] = np.nan
    batch, used = map(backend.put, (q, k, v, offsets, offsets)), map(backend.put, np.int32([[3, 7], [4, 2]]))
    results = backend.run(fa3.flash_attn_varlen_func, *batch, 7, 7, *used, causal=True, return_attn_probs=True)
    parts = attend(q[:3], k[:4], v[:4]), attend(q[3:5], k[:0], v[:0]), attend(q[5:], k[5:7], v[5:7])
    check([backend.get(each) for each in results], joined(parts), -np.inf)


@pytest.mark.filterwarnings("ignore:an earlier cuops call")  # the attention may notice the fault
@pytest.mark.parametrize(("name", "length"), [("seqused_q", 8), ("seqused_k", 8), ("seqused_k", -1)])
def test_a_used_length_outside_its_sequence_is_reported_by_name(backend, name, length):
    *heads, offsets, used = map(backend.put, (*normal(3, 12, 2, 32), np.int32([0, 5, 12]), np.int64([5, length])))
    with pytest.raises(IndexError, match=f"^{name} holds {length} at sequence 1,"):
        backend.run(fa3.flash_attn_varlen_func, *heads, offsets, offsets, 7, 7, **{name: used})


def test_unused_rows_get_no_gradient():
    torch = pytest.importorskip("torch")
    qkv, offsets, used = torch.tensor(normal(3, 5, 2, 32), requires_grad=True), torch.tensor([0, 5]), torch.tensor([3])
    outs = fa3.flash_attn_varlen_func(*qkv, offsets, offsets, 5, 5, used, used), fa3.flash_attn_func(*qkv[:, None, :3])
    torch.testing.assert_close(*[torch.autograd.grad(out.sum(), qkv) for out in outs])


def test_packed_queries_over_pages():
    case = Case([(3, 1), (1, 40)], page_size=16)
    arrays = case.arrays
    options = {"cu_seqlens_q": arrays["cu_seqlens_q"], "cache_seqlens": arrays["seq_lens"], "causal": True}
    heads, table = [arrays[name] for name in ("query", "key_cache", "value_cache")], arrays["block_table"]
    for pages in ({"page_table": table}, {"page_table": table[::-1], "cache_batch_idx": np.int32([1, 0])}):
        out, lse, *_ = fa3.flash_attn_with_kvcache(*heads, **pages, **options, return_softmax_lse=True)
        check((out, lse), case.expected, -np.inf)
    for entry in (-1, 2):
        with pytest.raises(IndexError, match="block_table holds -1"):
            fa3.flash_attn_with_kvcache(*heads, page_table=table, cache_batch_idx=np.int32([0, entry]), **options)


@pytest.mark.parametrize(("lengths", "entries"), [(None, None), (np.int64(5), [2, 0])])
def test_packed_queries_over_a_cache_without_pages(lengths, entries):
    q, (k, v) = normal(4, 2, 32), normal(2, 3, 9, 1, 32)
    options = {"cache_seqlens": lengths, "cache_batch_idx": entries and np.int32(entries), "return_softmax_lse": True}
    results = fa3.flash_attn_with_kvcache(q, k, v, cu_seqlens_q=np.int32([0, 3, 4]), **options)
    pairs = zip((q[:3], q[3:]), entries or (0, 1), strict=True)
    check(results[:2], joined(attend(own, k[b, :lengths], v[b, :lengths], causal=False) for own, b in pairs))


def test_latent_part_of_the_query_counts_for_the_scale():
    q, qv, k, v = normal(3, 2, 32), normal(3, 2, 64), normal(1, 9, 1, 32), normal(1, 9, 1, 64)
    results = fa3.flash_attn_with_kvcache(q, k, v, qv=qv, cu_seqlens_q=np.int32([0, 3]), return_softmax_lse=True)
    check(results[:2], attend(np.dstack([q, qv]), np.dstack([k[0], v[0]]), v[0], causal=False))
