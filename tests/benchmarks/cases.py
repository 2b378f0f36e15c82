"""The shapes that are timed, and who runs them. All data is random bfloat16, and all bounds checks are on."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch

import cuops

POSITIONS = 4096
"""Tokens are packed sequences of this length."""
WIDTH, COLUMNS = 4096, 1024
"""R and N of DeepSeek-V4's projection."""


@dataclass
class Case:
    op: str
    shape: str
    traffic: int
    """The bytes that have to be read plus those that have to be written, without tables and indices."""
    make: Callable
    """Makes one set of arguments."""
    run: Callable
    peers: dict = field(default_factory=dict)
    """By name, a function like `run`, or a pair of functions like `make` and `run`."""
    flops: int | None = None

    def contenders(self):
        peers = {name: peer if isinstance(peer, tuple) else (self.make, peer) for name, peer in self.peers.items()}
        return {"cuops": (self.make, self.run), **peers}


@functools.cache
def peer(name):
    try:
        return importlib.import_module(name)
    except Exception as error:
        pytest.skip(f"{name} cannot be imported: {error!r}")


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32, device="cuda")


def positions(tokens):
    return torch.arange(tokens, dtype=torch.int32, device="cuda") % POSITIONS


@functools.cache
def table(rotary_dim):
    frequencies = 10000 ** -(torch.arange(0, rotary_dim, 2, device="cuda") / rotary_dim)
    angles = torch.arange(POSITIONS, device="cuda")[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1)


def copy_of(traffic):
    """The limit that memory sets. Negation is PyTorch's quickest way to read an array and write another."""
    return (lambda: (randn(traffic // 4), randn(traffic // 4))), lambda a, b: torch.neg(a, out=b)


def _flashinfer_rotary(query, key, ids, size, neox):
    if query.ndim == 2:
        return peer("flashinfer").apply_rope_with_cos_sin_cache_inplace(ids, query, key, size, table(size), neox)
    # The public function flattens the heads, which a slice of them does not allow. This is the launch behind it.
    return peer("flashinfer").rope._apply_rope_pos_ids_cos_sin_cache(query, key, query, key, table(size), ids, not neox)


def rotary(label, tokens, heads, size, neox, arrays=None):
    op, traffic = cuops.FusedRotary(size, is_neox=neox), 4 * tokens * sum(heads) * size
    arrays = arrays or (lambda: [randn(tokens, count * size) for count in heads])
    return Case(
        "FusedRotary",
        f"{label}, T = {tokens}",
        traffic,
        lambda: (*arrays(), positions(tokens)),
        lambda query, key, ids: op(query, key, ids, table(size)),
        {"FlashInfer": lambda *arguments: _flashinfer_rotary(*arguments, size, neox), "copy": copy_of(traffic)},
    )


def packed_qkv(tokens):
    return randn(tokens, 48 * 128).split([32 * 128, 8 * 128, 8 * 128], 1)


def latent_slices(tokens):
    return randn(tokens, 128, 192)[..., 128:], randn(tokens, 1, 576)[..., 512:]


def mrope(label, tokens, section, interleaved):
    op, plain = cuops.FusedRotary(128, mrope_section=section, mrope_interleaved=interleaved), cuops.FusedRotary(128)

    def make():
        flat = positions(tokens)  # image patches on a grid of 64 x 64
        return randn(tokens, 32, 128), randn(tokens, 8, 128), torch.stack([flat, flat // 64, flat % 64])

    return Case(
        "FusedRotary, mrope",
        f"{label}, T = {tokens}",
        4 * tokens * 40 * 128,
        make,
        lambda query, key, ids: op(query, key, ids, table(128)),
        {"plain rotary": lambda query, key, ids: plain(query, key, ids[0], table(128))},
    )


def merge(decoding, each, prefills):
    op, lengths = cuops.MergePrefillDecode(128, 128), [1024] * prefills + [each] * decoding
    traffic = 4 * decoding * each * 128 * 128

    def make():
        outputs = torch.empty((2, sum(lengths), 128, 128), dtype=torch.bfloat16, device="cuda")
        outputs[:, 1024 * prefills :].normal_()
        encoder, decoder = ints([1024] * prefills + [0] * decoding), ints([0] * prefills + [100] * decoding)
        return *outputs, encoder, decoder, ints(lengths), ints([0, *lengths]).cumsum(0, dtype=torch.int32), each

    shape = f"{decoding} x {each}" + f", with {prefills} prefills" * bool(prefills)
    return Case("MergePrefillDecode", shape, traffic, make, op, {"copy": copy_of(traffic)})


def mask(batch, queries, keys, with_stops, image=0):
    """Stops are causal. With `image`, every other run of so many tokens sees all of itself."""
    op = cuops.AttnMaskQ()

    def make():
        steps = torch.arange(batch + 1, dtype=torch.int32, device="cuda")
        stops = torch.arange(keys - queries + 1, keys + 1, dtype=torch.int32, device="cuda").repeat(batch)
        if image:
            stops = torch.where((stops - 1) // image % 2 == 1, -(-stops // image) * image, stops)
        pairs = torch.stack([torch.zeros_like(stops), stops], 1) if with_stops else None
        return (
            steps * queries,
            steps * keys,
            pairs,
            torch.empty((1, 1, batch * keys, 4), dtype=torch.int32, device="cuda"),
        )

    return Case(
        "AttnMaskQ, attn_mask_kv" if with_stops else "AttnMaskQ",
        f"{batch} x {queries} x {keys}" + ", half in images" * bool(image),
        16 * batch * keys,
        make,
        lambda cu_q, cu_k, pairs, out: op(cu_q, cu_k, pairs, out=out),
        {"fill": lambda cu_q, cu_k, pairs, out: out.fill_(1)},
    )


def quantizer(name, groups, tokens):
    traffic = tokens * groups * (3 * WIDTH + WIDTH // 128 * 4)
    unrotate, quantize = cuops.InverseRopeQuant(groups), cuops.BlockQuant()
    run = {
        "InverseRopeQuant": lambda o, ids: unrotate(o, ids, table(64)),
        "BlockQuant": lambda o, ids: quantize(o.view(tokens, groups, WIDTH)),
    }[name]

    def make():
        return randn(tokens, 8 * groups, 512), positions(tokens)

    return Case(name, f"G = {groups}, T = {tokens}", traffic, make, run, {"copy": copy_of(traffic)})


def _cublas(groups, tokens):
    def make():
        return randn(tokens, groups, WIDTH), randn(groups, COLUMNS, WIDTH)

    return make, lambda a, w: torch.einsum("bhr,hdr->bhd", a, w)


def _deep_gemm(pdl, a, w, out):
    peer("deep_gemm").set_pdl(pdl)
    peer("deep_gemm").fp8_einsum("bhr,hdr->bhd", a, w, out)


def einsum(groups, tokens, portable=False):
    op = cuops.Fp8Einsum(portable=portable)

    def make():
        a = cuops.BlockQuant(scales="exact")(randn(tokens, groups, WIDTH))
        w = cuops.BlockQuant((128, 128), scales="exact")(randn(groups, COLUMNS, WIDTH))
        return a, w, randn(tokens, groups, COLUMNS)

    def make_for_deep_gemm():  # in the layout that it needs to run without a transpose of its own
        (a, scales), w, out = make()
        return (a, scales.permute(1, 2, 0).contiguous().permute(2, 0, 1)), w, out

    peers = {"cuBLAS bfloat16": _cublas(groups, tokens)}
    if not portable:
        peers["DeepGEMM"] = make_for_deep_gemm, functools.partial(_deep_gemm, True)
        peers["DeepGEMM, no PDL"] = make_for_deep_gemm, functools.partial(_deep_gemm, False)
    traffic = groups * (COLUMNS * WIDTH + tokens * (WIDTH + 2 * COLUMNS))
    name = "Fp8Einsum, portable" if portable else "Fp8Einsum"
    return Case(name, f"G = {groups}, T = {tokens}", traffic, make, lambda a, w, out: op(a, w, out=out), peers)


def projection(groups, tokens):
    def make():
        op = cuops.OutputProjection(*cuops.BlockQuant((128, 128))(randn(groups * COLUMNS, WIDTH)), groups)
        arguments = randn(tokens, 8 * groups, 512), positions(tokens), table(64)
        op(*arguments)
        return op, *arguments

    traffic = groups * (COLUMNS * WIDTH + 2 * tokens * (WIDTH + COLUMNS))
    peers = {"cuBLAS bfloat16": _cublas(groups, tokens)}
    return Case("OutputProjection", f"G = {groups}, T = {tokens}", traffic, make, lambda op, *rest: op(*rest), peers)


def _caches(tokens):
    """Pages of 16 in a random order."""
    pages = torch.randperm(tokens // 16, device="cuda")
    slots = (pages[:, None] * 16 + torch.arange(16, device="cuda")).ravel()
    return randn(tokens // 16, 16, 8, 128), randn(tokens // 16, 16, 8, 128), slots


def cache_append(tokens):
    traffic = 4 * tokens * 16 * 128

    def make():
        return randn(tokens, 8, 128), randn(tokens, 8, 128), *_caches(tokens)

    return Case("CacheAppend", f"T = {tokens}", traffic, make, cuops.CacheAppend(), {"copy": copy_of(traffic)})


def rotary_append(tokens):
    op = cuops.RotaryAppend(cuops.FusedRotary(128))
    weights = functools.cache(lambda: {"q_norm_weight": 1 + randn(128) / 8, "k_norm_weight": 1 + randn(128) / 8})
    return Case(
        "RotaryAppend",
        f"T = {tokens}",
        2 * tokens * (48 + 56) * 128,
        lambda: (*packed_qkv(tokens), positions(tokens), table(128), *_caches(tokens)),
        lambda *arguments: op(*arguments, **weights()),
        {"copy of QKV": copy_of(4 * tokens * 48 * 128)},
    )


def merge_states(tokens):
    traffic = 3 * tokens * 32 * (2 * 128 + 4)
    return Case(
        "MergeStates",
        f"T = {tokens}",
        traffic,
        lambda: [array for _ in "ab" for array in (randn(tokens, 32, 128), randn(tokens, 32, dtype=torch.float32))],
        cuops.MergeStates(lse_layout="TH", lse_base="2"),
        {"FlashInfer": lambda *states: peer("flashinfer").merge_state(*states), "copy": copy_of(traffic)},
    )


_MASKS = [(8, 512, 512), (1, 32768, 32768), (1, 131072, 131072), (256, 1, 4096), (64, 512, 4096)]
_PROJECTIONS = [(groups, tokens) for groups in (2, 8, 16) for tokens in (8, 64, 256, 1024, 16384)]

CASES = [
    *(rotary("32+8 x 128", t, (32, 8), 128, True) for t in (1, 64, 1024, 16384, 131072)),
    *(rotary("128+1 x 64, interleaved", t, (128, 1), 64, False) for t in (64, 16384)),
    *(rotary("packed QKV", t, (32, 8), 128, True, lambda t=t: packed_qkv(t)[:2]) for t in (64, 16384)),
    *(rotary("64 of 192", t, (128, 1), 64, False, functools.partial(latent_slices, t)) for t in (64, 16384)),
    mrope("in runs", 16384, (16, 24, 24), False),
    mrope("interleaved", 16384, (24, 20, 20), True),
    *(merge(*shape) for shape in ((64, 1, 4), (256, 1, 4), (512, 8, 0))),
    *(mask(*shape, with_stops) for with_stops in (False, True) for shape in _MASKS),
    mask(1, 32768, 32768, True, image=1024),
    *(quantizer(name, g, t) for name in ("InverseRopeQuant", "BlockQuant") for g, t in _PROJECTIONS if t >= 1024),
    *(einsum(*shape) for shape in _PROJECTIONS),
    *(projection(*shape) for shape in _PROJECTIONS),
    *(einsum(g, t, portable=True) for g, t in _PROJECTIONS if t in (8, 64, 16384)),
    *(rotary_append(t) for t in (64, 1024, 16384)),
    *(cache_append(t) for t in (64, 4096, 16384)),
    *(merge_states(t) for t in (64, 1024, 16384)),
]
