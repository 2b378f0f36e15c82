"""The shapes of DeepSeek's attention that are timed, on pages of 64. Neither a peer's planning is, nor its padding."""

import functools

import torch
from attention_cases import read_of
from cases import Case, copy_of, ints, peer, randn
from engine import fa3

import cuops

PAGE_SIZE, CONTEXT, SCALE = 64, 4096, 192**-0.5
OP = "DeepSeek attention"
FORMATS = {"V3.2": (656, 576), "V4": (584, 512)}
"""The bytes and the elements of a row."""


def flash_mla():
    return peer("vllm.third_party.flashmla.flash_mla_interface")


def ours(kind, call):
    """The op as it runs by default, and as a peer, its portable loop."""
    default, portable = (functools.partial(call, kind(SCALE, portable=portable)) for portable in (False, True))
    return default, {"cuops, portable": portable}


def dense(heads, batch, keys):
    pages = batch * keys // PAGE_SIZE
    table = functools.cache(lambda: torch.randperm(pages, dtype=torch.int32, device="cuda").view(batch, -1))
    lengths, offsets = functools.cache(lambda: ints([keys] * batch)), functools.cache(lambda: ints(range(batch + 1)))
    schedule = functools.cache(lambda: flash_mla().get_mla_metadata()[0])

    def run_flash_mla(query, cache):
        arguments = query[:, None], cache[:, :, None], table(), lengths(), 512, schedule()
        return flash_mla().flash_mla_with_kvcache(*arguments, softmax_scale=SCALE)

    @functools.cache
    def fa3_options():
        shared = {"causal": True, "cu_seqlens_q": offsets()}
        sizes = batch, 1, keys, heads, 1, 64, lengths()
        plan = fa3().get_scheduler_metadata(*sizes, headdim_v=512, page_size=PAGE_SIZE, **shared)
        keys_at = {"max_seqlen_q": 1, "max_seqlen_k": keys, "seqused_k": lengths(), "block_table": table()}
        return {**shared, **keys_at, "scheduler_metadata": plan, "softmax_scale": SCALE, "fa_version": 3}

    def run_fa3(query, cache):
        parts = query[..., 512:], cache[:, :, None, 512:], cache[:, :, None, :512]
        return fa3().flash_attn_varlen_func(*parts, q_v=query[..., :512], **fa3_options())

    def make():
        return randn(batch, heads, 576), randn(pages, PAGE_SIZE, 576)

    run, peers = ours(cuops.LatentAttention, lambda op, query, cache: op(query, cache, table(), lengths()))
    traffic = batch * keys * 1152
    peers |= {"FlashMLA": run_flash_mla, "FA3": run_fa3, "read": read_of(traffic)}
    return Case(OP, f"dense, {heads} heads, {batch} x {keys}", traffic, make, run, peers, batch * keys * heads * 2176)


def quantised_cache(model, contexts):
    size, head_size = FORMATS[model]
    cache = torch.empty(CONTEXT // PAGE_SIZE, PAGE_SIZE, size, dtype=torch.uint8, device="cuda")
    cuops.LatentAppend()(randn(CONTEXT, head_size), cache, ints(range(CONTEXT)))
    return cache.repeat(contexts, 1, 1)


def random_slots(tokens, count, among, apart):
    """Different ones for each token, in a context that starts `apart` after the previous token's."""
    slots = torch.rand(tokens, among, device="cuda").topk(count).indices
    return (slots + apart * torch.arange(tokens, device="cuda")[:, None]).int()


def sparse_decode(model, heads, tokens):
    (size, head_size), counts = FORMATS[model], [2048] if model == "V3.2" else [128, 512]
    slots = functools.cache(lambda: [random_slots(tokens, count, CONTEXT, CONTEXT) for count in counts])
    sinks = functools.cache(lambda heads: randn(heads, dtype=torch.float32) if model == "V4" else None)
    schedule = functools.cache(lambda: flash_mla().get_mla_metadata()[0])

    def make(heads):
        return randn(tokens, heads, head_size), *[quantised_cache(model, tokens) for _ in counts]

    def call(op, query, cache, *extra):
        return op(query, cache, slots()[0], extra=(*extra, slots()[1]) if extra else None, sinks=sinks(heads))

    def run_flash_mla(query, cache, *extra):
        options = {"is_fp8_kvcache": True, "indices": slots()[0][:, None], "attn_sink": sinks(query.shape[1])}
        if extra:
            options |= {"extra_k_cache": extra[0][:, :, None], "extra_indices_in_kvcache": slots()[1][:, None]}
        arguments = query[:, None], cache[:, :, None], None, None, 512, schedule()
        return flash_mla().flash_mla_with_kvcache(*arguments, softmax_scale=SCALE, **options)

    run, peers = ours(cuops.SparseAttention, call)
    traffic, flops = tokens * sum(counts) * size, tokens * sum(counts) * heads * 2 * (head_size + 512)
    peers |= {"FlashMLA": (lambda: make(max(heads, 64)), run_flash_mla), "read": read_of(traffic)}
    return Case(OP, f"{model} decode, {heads} heads, T = {tokens}", traffic, lambda: make(heads), run, peers, flops)


def sparse_prefill(heads, tokens=4096, count=640, rows=8192):
    slots = functools.cache(lambda: random_slots(tokens, count, rows, 0))

    def run_flash_mla(query, cache):
        return flash_mla().flash_mla_sparse_fwd(query, cache.view(rows, 1, 512), slots()[:, None], SCALE)

    def make():
        return randn(tokens, heads, 512), randn(rows // PAGE_SIZE, PAGE_SIZE, 512)

    run, peers = ours(cuops.SparseAttention, lambda op, query, cache: op(query, cache, slots()))
    shape, traffic = f"V4 prefill, {heads} heads, T = {tokens}", 1024 * (rows + 2 * tokens * heads)
    return Case(OP, shape, traffic, make, run, peers | {"FlashMLA": run_flash_mla}, tokens * count * heads * 2048)


def append(model, tokens):
    """Whole pages, in a shuffled order, as a prefill fills them."""
    (size, head_size), op = FORMATS.get(model, (576, 576)), cuops.LatentAppend()
    dtype, pages = torch.uint8 if model in FORMATS else torch.bfloat16, tokens // PAGE_SIZE
    starts = functools.cache(lambda: torch.randperm(pages, device="cuda")[:, None] * PAGE_SIZE)
    slots = functools.cache(lambda: (starts() + ints(range(PAGE_SIZE))).ravel())

    def make():
        return randn(tokens, head_size), torch.empty(pages, PAGE_SIZE, size, dtype=dtype, device="cuda")

    shape, traffic = f"{model}, T = {tokens}", tokens * (2 * head_size + size * dtype.itemsize)
    return Case("LatentAppend", shape, traffic, make, lambda *arrays: op(*arrays, slots()), {"copy": copy_of(traffic)})


CASES = [
    *(dense(heads, *shape) for heads in (16, 128) for shape in [(1, 8192), (32, 4096), (128, 4096)]),
    *(sparse_decode("V3.2", *shape) for shape in [(16, 8), (16, 64), (128, 64)]),
    *(sparse_decode("V4", *shape) for shape in [(8, 8), (16, 64), (64, 8), (64, 64), (128, 256)]),
    *(sparse_prefill(heads) for heads in (16, 64)),
    *(append(model, tokens) for model in ("bfloat16", "V3.2", "V4") for tokens in (4096, 16384)),
]
