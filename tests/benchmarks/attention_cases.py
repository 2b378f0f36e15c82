"""The attention shapes that are timed."""

import functools
import os

import torch
from batches import AWKWARD, Batch, sweep
from cases import Case, ints, peer, randn, table
from engine import Calls, fa3, fa4
from foreign import launch_with_pdl
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import cuops

SWEEP_SEED, SWEEP_BATCHES = int(os.environ.get("SWEEP_SEED", 2027)), 48
"""Tune on other seeds than the one that the docs report."""

_READ = """
extern "C" __global__ void __launch_bounds__(256, 4) read_all(uint4* data, size_t count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  unsigned seen = 0;
  for (size_t i = 0; i < 4; ++i) {
    const uint4 x = __ldcg(data + min((blockIdx.x * 4 + i) * 256 + threadIdx.x, count - 1));
    seen ^= x.x ^ x.y ^ x.z ^ x.w;
  }
  if (seen == 1 && count == 1) data->x = seen;  // never, but it keeps the loads
}"""


def read_of(traffic):
    """The limit that memory sets for decode: a kernel that only reads as many contiguous bytes, with PDL."""

    def read(data):
        count, stream = traffic // 16, torch.cuda.current_stream().cuda_stream
        launch_with_pdl(_READ, "read_all", -(-count // 1024), 256, stream, data.data_ptr(), count)

    return lambda: (randn(traffic // 2),), read


def decode(shape, keys, queries=1, **options):
    calls = Calls(Batch(keys, [queries] * len(keys), **options), sinks="window" in options)
    xqa = {"XQA": calls.run_xqa} if queries == 1 else {}  # which needs a mask array for more
    return calls.case("PagedAttention, decode", shape, {**xqa, "read": read_of(calls.traffic)}, flops=False)


def chunk(shape, keys, queries):
    return Calls(Batch(keys, queries)).case("PagedAttention, chunks", shape)


def any_batch(op, shape, batch):
    calls = Calls(batch)
    return calls.case(
        op, shape, {"cuops, as vLLM": calls.run_compat_vllm, "cuops, as flash_attn": calls.run_compat_flash_attn}
    )


def chain(batch, keys):
    """A decode step's rotary, append and attention, with no kernel between them. The peers' append is cuops' too."""
    paged, rotary, append = Calls(Batch([keys] * batch, [1] * batch)), cuops.FusedRotary(128), cuops.CacheAppend()
    fused = cuops.RotaryAppend(rotary)
    places = functools.cache(lambda: cuops.paged_slots(paged.at.table, paged.at.lengths, page_size=16))

    def make():
        return *paged.make(), randn(batch, 8, 128), randn(batch, 8, 128)

    def run(query, key_cache, value_cache, key, value):
        fused(query, key, value, places()[0], table(128), key_cache, value_cache, places()[1])
        return paged.ours(query, key_cache, value_cache)

    def run_peers(attend, query, key_cache, value_cache, key, value):
        flat = query.flatten(1), key.flatten(1)
        peer("flashinfer").apply_rope_with_cos_sin_cache_inplace(places()[0], *flat, 128, table(128))
        append(key, value, key_cache, value_cache, places()[1])
        return attend(query, key_cache, value_cache)

    def run_early(*arrays):
        cuops.set_pdl(True, early=True)
        try:
            return run(*arrays)
        finally:
            cuops.set_pdl(True)

    attentions = {"FlashInfer and FA3": paged.run_fa3, "FlashInfer and XQA": paged.run_xqa}
    peers = {name: functools.partial(run_peers, attend) for name, attend in attentions.items()}
    peers["cuops, early PDL"] = run_early
    return Case("Rotary, append and decode, as a chain", f"{batch} x {keys}", paged.traffic, make, run, peers)


def packed(tokens, heads=(32, 8), sizes=(128, 128)):
    """A function that makes query, key and value, and their traffic with the result."""
    shapes = (heads[0], sizes[0]), (heads[1], sizes[0]), (heads[1], sizes[1])
    return lambda: tuple(randn(tokens, *shape) for shape in shapes), 2 * tokens * sum(heads) * sum(sizes)


def prefill(batch, length, heads=(32, 8), sizes=(128, 128), portable=False):
    op, tokens = cuops.Attention(causal=True, portable=portable), batch * length
    offsets = functools.cache(lambda: ints(range(0, tokens + 1, length)))

    def as_batch(arrays):
        return [array.unflatten(0, (batch, length)) for array in arrays]

    def run_pytorch(backend, *arrays):
        with sdpa_kernel(backend):
            views = [array.transpose(1, 2) for array in as_batch(arrays)]
            return torch.nn.functional.scaled_dot_product_attention(*views, is_causal=True, enable_gqa=True)

    def run_fa3(*arrays):
        return fa3().flash_attn_varlen_func(*arrays, length, offsets(), length, offsets(), causal=True, fa_version=3)

    def run_fa4(*arrays):
        return fa4().flash_attn_func(*as_batch(arrays), causal=True)

    shape = f"{batch} x {length}" + f", {heads[0]}/{heads[1]} heads of {sizes[0]}" * (sizes[0] != 128)
    peers = {"FA3": run_fa3, "FA4": run_fa4, "cuDNN": functools.partial(run_pytorch, SDPBackend.CUDNN_ATTENTION)}
    peers["cuops, as a batch"] = lambda *arrays: op(*as_batch(arrays))
    if portable:
        peers = {"FA2": functools.partial(run_pytorch, SDPBackend.FLASH_ATTENTION)}
    (make, traffic), flops = packed(tokens, heads, sizes), tokens * (length + 1) * heads[0] * sum(sizes)
    name = "Attention, portable prefill" if portable else "Attention, prefill"
    return Case(name, shape, traffic, make, lambda *arrays: op(*arrays, offsets()), peers, flops)


class Documents:
    """Causal documents as offsets, as a FlashMask, and for FlexAttention. Making those is not timed."""

    def __init__(self, lengths, window=None):
        self.lengths, self.window, self.tokens = lengths, window, sum(lengths)
        self.pairs = sum(min(i + 1, window or length) for length in lengths for i in range(length))

    @functools.cached_property
    def offsets(self):
        return ints([0, *self.lengths]).cumsum(0, dtype=torch.int32)

    @functools.cached_property
    def mask(self):
        return cuops.AttnMaskQ(window=self.window)(self.offsets, self.offsets, None, self.tokens)

    @functools.cached_property
    def flex(self):
        document, window = torch.repeat_interleave(ints(self.lengths)), self.window

        def in_document(batch, head, query, key):
            return (document[query] == document[key]) & (key <= query)

        def in_window(batch, head, query, key):
            return (query - key < window) & (key <= query)

        blocks = create_block_mask(in_window if window else in_document, None, None, self.tokens, self.tokens)
        return functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks, enable_gqa=True)

    def run_flex(self, *arrays):
        return self.flex(*[array.transpose(0, 1)[None] for array in arrays])


def masked(shape, lengths, window=None):
    """FA3 gets offsets in place of a mask."""
    op, own, sides = cuops.MaskedAttention(), Documents(lengths, window), (window - 1, 0) if window else (-1, -1)

    def run_fa3(*arrays):
        sizes = max(lengths), own.offsets
        return fa3().flash_attn_varlen_func(*arrays, *sizes, *sizes, causal=True, window_size=sides, fa_version=3)

    (make, traffic), peers = packed(own.tokens), {"FlexAttention": own.run_flex, "FA3": run_fa3}
    flops = 4 * own.pairs * 32 * 128
    return Case("MaskedAttention", shape, traffic, make, lambda *arrays: op(*arrays, own.mask), peers, flops)


def documents(count, length=256):
    """A mask of many short documents, beside the same as offsets."""
    tokens, masked, packed_op = count * length, cuops.MaskedAttention(), cuops.Attention(causal=True)
    offsets = functools.cache(lambda: ints(range(0, tokens + 1, length)))
    mask = functools.cache(lambda: cuops.AttnMaskQ()(offsets(), offsets(), None, tokens))
    (make, traffic), peers = packed(tokens, (8, 2)), {"Attention": lambda *arrays: packed_op(*arrays, offsets())}
    shape, flops = f"{count} x {length}, 8/2 heads", 2 * tokens * (length + 1) * 8 * 128
    return Case("MaskedAttention, many documents", shape, traffic, make, lambda *a: masked(*a, mask()), peers, flops)


MASKS = [
    ("7 documents in 16384 tokens", [300, 5000, 1111, 77, 2900, 4096, 2900]),
    ("a window of 1024 in 16384 tokens", [16384], 1024),
]
_PREFILLS = [(1, 512), (64, 256), (16, 1024), (4, 4096), (1, 16384)]
_EVEN = [(1, 1024), (1, 8192), (1, 131072), (8, 4096), (64, 1024), (64, 4096), (256, 256)]

CASES = [
    *(decode(f"{batch} x {keys}", [keys] * batch) for batch, keys in _EVEN),
    decode("64, ragged", [int(64 * 1.09**i) for i in range(64)]),
    decode("64 x 4096, 8/1 heads", [4096] * 64, heads=(8, 1)),
    decode("16 x 2048, 28/4 heads", [2048] * 16, heads=(28, 4)),
    decode("64 x 4096, 64/8 heads of 64, window 128, sinks", [4096] * 64, heads=(64, 8), size=64, window=128),
    decode("32 x 4096, 4 queries each", [4096] * 32, queries=4),
    *(decode(f"{batch} x 4096, FP8", [4096] * batch, fp8=True) for batch in (8, 64)),
    *(chain(*shape) for shape in [(1, 1024), (8, 4096), (64, 1024)]),
    *(prefill(*shape) for shape in _PREFILLS),
    prefill(4, 4096, (64, 8), (64, 64)),
    prefill(4, 4096, (16, 8), (256, 256)),
    prefill(4, 4096, (16, 16), (192, 128)),
    chunk("2048 queries over 8192 keys", [8192], [2048]),
    chunk("512 queries and 64 decodes, 4096 keys each", [4096] * 65, [512] + [1] * 64),
    chunk("2 prefills of 2048", [2048] * 2, [2048] * 2),
    chunk("a prefill of 2048, and 16 queries over 131072 keys", [2048, 131072], [2048, 16]),
    *(any_batch("Attention, awkward batches", shape, batch) for shape, batch in AWKWARD.items()),
    *(any_batch("Attention, random batches", str(batch), batch) for batch in sweep(SWEEP_SEED, SWEEP_BATCHES)),
    *(masked(*mask) for mask in MASKS),
    *(documents(count) for count in (1024, 10240)),
    *(prefill(*shape, portable=True) for shape in _PREFILLS),
]
