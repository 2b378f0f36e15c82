"""The attention shapes that are timed. A peer's planning is not, and nor is the cast of its query for an FP8 cache."""

import ctypes
import functools
import struct
from types import SimpleNamespace

import torch
from cases import Case, ints, peer, randn, table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import cuops
from cuops._runtime import device, driver

PAGE_SIZE, FP8 = 16, torch.float8_e4m3fn

_READ = """
extern "C" __global__ void __launch_bounds__(256, 4) read_all(uint4* data, size_t count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
  unsigned seen = 0;
  for (size_t i = 0; i < 4; ++i) {
    const uint4 x = __ldcg(data + min((blockIdx.x * 4 + i) * 256 + threadIdx.x, count - 1));
    seen ^= x.x ^ x.y ^ x.z ^ x.w;
  }
  if (seen == 1 && count == 1) data->x = seen;  // never, but it keeps the loads
}"""


@functools.cache
def _read_kernel():
    import cupy

    return cupy.RawKernel(_READ, "read_all").kernel


def read_of(traffic):
    """The limit that memory sets for decode: a kernel that only reads as many contiguous bytes, with PDL."""

    def read(data):
        count, stream = traffic // 16, torch.cuda.current_stream().cuda_stream
        attribute = ctypes.addressof(device._PDL_ATTRIBUTE)
        config = struct.pack("7I4xQQI4x", -(-count // 1024), 1, 1, 256, 1, 1, 0, stream, attribute, 1)
        values = [ctypes.c_uint64(value) for value in (data.data_ptr(), count)]
        pointers = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
        driver.call("cuLaunchKernelEx", config, ctypes.c_void_p(_read_kernel().ptr), pointers, None)

    return lambda: (randn(traffic // 2),), read


def fa3():
    return peer("vllm.vllm_flash_attn.flash_attn_interface")


class Paged:
    """A batch over shuffled pages, and the calls of each contender on it."""

    def __init__(self, keys, queries=1, heads=(32, 8), size=128, window=None, fp8=False):
        self.keys, self.heads, self.size, self.window, self.fp8 = keys, heads, size, window, fp8
        self.queries = queries if isinstance(queries, list) else [queries] * len(keys)
        self.op = cuops.PagedAttention(window=window)
        self.traffic = sum(min(n, window or n) for n in keys) * heads[1] * size * (2 if fp8 else 4)

    @functools.cached_property
    def indices(self):
        counts = [-(-n // PAGE_SIZE) for n in self.keys]
        pages = torch.randperm(sum(counts), dtype=torch.int32, device="cuda").split(counts)
        return SimpleNamespace(
            table=torch.nn.utils.rnn.pad_sequence(pages, batch_first=True),
            lengths=ints(self.keys),
            offsets=ints([0, *self.queries]).cumsum(0, dtype=torch.int32),
            sinks=randn(self.heads[0]) if self.window else None,
            pages=sum(counts),
        )

    def make(self):
        dtype = FP8 if self.fp8 else torch.bfloat16
        caches = [randn(self.indices.pages, PAGE_SIZE, self.heads[1], self.size).to(dtype) for _ in "kv"]
        return randn(sum(self.queries), self.heads[0], self.size), *caches

    def ours(self, query, keys, values):
        at, most = self.indices, max(self.queries)
        offsets = at.offsets if most > 1 else None
        return self.op(query, keys, values, at.table, at.lengths, offsets, sinks=at.sinks, max_query_len=most)

    @functools.cached_property
    def fa3_options(self):
        at, batch, sides = self.indices, len(self.keys), (self.window - 1, 0) if self.window else (-1, -1)
        sizes = batch, max(self.queries), max(self.keys), *self.heads, self.size
        mask = {"causal": True, "window_size": sides, "cu_seqlens_q": at.offsets}
        schedule = fa3().get_scheduler_metadata(
            *sizes, at.lengths, FP8 if self.fp8 else torch.bfloat16, page_size=PAGE_SIZE, **mask
        )
        scale = torch.ones(1, device="cuda").expand(batch, self.heads[1]) if self.fp8 else None
        return {
            **mask,
            **{"max_seqlen_q": sizes[1], "max_seqlen_k": sizes[2], "seqused_k": at.lengths, "block_table": at.table},
            **dict.fromkeys(("q_descale", "k_descale", "v_descale"), scale),
            **{"s_aux": at.sinks, "scheduler_metadata": schedule, "fa_version": 3},
        }

    def make_for_fa3(self):
        query, keys, values = self.make()
        return query.to(keys.dtype), keys, values

    def run_fa3(self, *arrays):
        return fa3().flash_attn_varlen_func(*arrays, **self.fa3_options)

    @functools.cached_property
    def xqa_options(self):
        at = self.indices
        return {
            "workspace_buffer": torch.zeros(2**28, dtype=torch.uint8, device="cuda"),
            **{"block_tables": at.table, "seq_lens": at.lengths, "max_seq_len": max(self.keys)},
            **{"bmm1_scale": self.size**-0.5, "window_left": (self.window or 0) - 1},
            "sinks": None if at.sinks is None else at.sinks.float(),
        }

    def run_xqa(self, query, *caches):
        return peer("flashinfer.decode").xqa_batch_decode_with_kv_cache(query, caches, **self.xqa_options)


def decode(shape, keys, **options):
    batch = Paged(keys, **options)
    peers = {"FA3": (batch.make_for_fa3, batch.run_fa3), "XQA": batch.run_xqa, "read": read_of(batch.traffic)}
    if batch.queries[0] > 1:
        del peers["XQA"]  # which needs a mask array for that
    return Case("PagedAttention, decode", shape, batch.traffic, batch.make, batch.ours, peers)


def chunk(shape, keys, queries, **options):
    batch = Paged(keys, queries, **options)
    pairs = sum(q * k - q * (q - 1) // 2 for q, k in zip(batch.queries, keys, strict=True))
    peers = {} if options else {"FA3": batch.run_fa3}
    return Case("PagedAttention, chunks", shape, batch.traffic, batch.make, batch.ours, peers, 4 * pairs * 32 * 128)


def chain(batch, keys):
    """A decode step's rotary, append and attention, each after another kernel. The peers' append is cuops' too."""
    paged, rotary, append = Paged([keys] * batch), cuops.FusedRotary(128), cuops.CacheAppend()
    fused = cuops.RotaryAppend(rotary)
    places = functools.cache(lambda: cuops.paged_slots(paged.indices.table, paged.indices.lengths, page_size=PAGE_SIZE))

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

    attentions = {"FlashInfer and FA3": paged.run_fa3, "FlashInfer and XQA": paged.run_xqa}
    peers = {name: functools.partial(run_peers, attend) for name, attend in attentions.items()}
    return Case("Rotary, append and decode, as a chain", f"{batch} x {keys}", paged.traffic, make, run, peers)


def packed(tokens, heads=(32, 8), sizes=(128, 128)):
    """A function that makes query, key and value, and their traffic with the result."""
    shapes = (heads[0], sizes[0]), (heads[1], sizes[0]), (heads[1], sizes[1])
    return lambda: tuple(randn(tokens, *shape) for shape in shapes), 2 * tokens * sum(heads) * sum(sizes)


def prefill(batch, length, heads=(32, 8), sizes=(128, 128), portable=False):
    op, tokens = cuops.Attention(causal=True, portable=portable), batch * length
    offsets = functools.cache(lambda: ints(range(0, tokens + 1, length)))

    def run_pytorch(backend, *arrays):
        with sdpa_kernel(backend):
            views = [array.unflatten(0, (batch, length)).transpose(1, 2) for array in arrays]
            return torch.nn.functional.scaled_dot_product_attention(*views, is_causal=True, enable_gqa=True)

    def run_fa3(*arrays):
        return fa3().flash_attn_varlen_func(*arrays, length, offsets(), length, offsets(), causal=True, fa_version=3)

    shape = f"{batch} x {length}" + f", {heads[0]}/{heads[1]} heads of {sizes[0]}" * (sizes[0] != 128)
    peers = {"FA3": run_fa3, "cuDNN": functools.partial(run_pytorch, SDPBackend.CUDNN_ATTENTION)}
    if portable:
        peers = {"FA2": functools.partial(run_pytorch, SDPBackend.FLASH_ATTENTION)}
    (make, traffic), flops = packed(tokens, heads, sizes), tokens * (length + 1) * heads[0] * sum(sizes)
    name = "Attention, portable prefill" if portable else "Attention, prefill"
    return Case(name, shape, traffic, make, lambda *arrays: op(*arrays, offsets()), peers, flops)


def masked(shape, lengths, window=None):
    """Causal documents. FlexAttention's BlockMask is not timed, and FA3 gets offsets in place of a mask."""
    op, tokens, sides = cuops.MaskedAttention(), sum(lengths), (window - 1, 0) if window else (-1, -1)
    offsets = functools.cache(lambda: ints([0, *lengths]).cumsum(0, dtype=torch.int32))
    mask = functools.cache(lambda: cuops.AttnMaskQ(window=window)(offsets(), offsets(), None, tokens))

    @functools.cache
    def flex():
        document = torch.repeat_interleave(ints(lengths))

        def in_document(batch, head, query, key):
            return (document[query] == document[key]) & (key <= query)

        def in_window(batch, head, query, key):
            return (query - key < window) & (key <= query)

        blocks = create_block_mask(in_window if window else in_document, None, None, tokens, tokens)
        return functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks, enable_gqa=True)

    def run_fa3(*arrays):
        sizes = max(lengths), offsets()
        return fa3().flash_attn_varlen_func(*arrays, *sizes, *sizes, causal=True, window_size=sides, fa_version=3)

    peers = {"FlexAttention": lambda *arrays: flex()(*[a.transpose(0, 1)[None] for a in arrays]), "FA3": run_fa3}
    pairs = sum(min(i + 1, window or tokens) for length in lengths for i in range(length))
    make, traffic = packed(tokens)
    return Case(
        "MaskedAttention", shape, traffic, make, lambda *arrays: op(*arrays, mask()), peers, 4 * pairs * 32 * 128
    )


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
    chunk("2048 queries over 8192 keys, FP8", [8192], [2048], fp8=True),
    masked("7 documents in 16384 tokens", [300, 5000, 1111, 77, 2900, 4096, 2900]),
    masked("a window of 1024 in 16384 tokens", [16384], window=1024),
    *(prefill(*shape, portable=True) for shape in _PREFILLS),
]
