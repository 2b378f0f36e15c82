"""RotaryAppend: the norm against float64, and from there on FusedRotary and a loop of stores, bit for bit."""

import fp8_oracle as fp8
import numpy as np
import pytest
from backends import BFLOAT16, FP8, assert_same_bits
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from cuops import FusedRotary, RotaryAppend

NEOX = [-1.984111, 1.959901, 2.462378, 4.019800]
INTERLEAVED = [-1.142640, 1.922076, 2.959851, 4.029800]


def step(
    tokens=3, heads=(4, 2), size=32, dtype=BFLOAT16, cache_dtype=None, rotary_dim=None, value_size=None, norm=True
):
    """The arguments of a call, by name."""
    rng = np.random.default_rng(tokens)
    value_size, pages = value_size or size, tokens // 4 + 2

    def random(*shape, dtype=dtype):
        return (rng.normal(size=shape) * np.exp2(rng.uniform(-3, 3, (*shape[:-1], 1)))).astype(np.float32).astype(dtype)

    arguments = {
        "query": random(tokens, heads[0], size),
        "key": random(tokens, heads[1], size),
        "value": random(tokens, heads[1], value_size),
        "position_ids": rng.integers(1, 16, tokens),
        "cos_sin_cache": fp8.rotary_table(16, size if rotary_dim is None else rotary_dim),
        "key_cache": random(pages, 4, heads[1], size, dtype=cache_dtype or dtype),
        "value_cache": random(pages, 4, heads[1], value_size, dtype=cache_dtype or dtype),
        "slot_mapping": rng.permutation(pages * 4)[:tokens],
    }
    if norm:
        arguments |= {name: rng.uniform(0.5, 2, size).astype(dtype) for name in ("q_norm_weight", "k_norm_weight")}
    if cache_dtype:
        arguments |= {"k_scale": 0.03, "v_scale": np.float32([0.7])}
    return arguments


def place(backend, arguments, **placements):
    return {
        name: backend.put(value, **placements.get(name, {})) if isinstance(value, np.ndarray) else value
        for name, value in arguments.items()
    }


def assert_normalised(actual, heads, weight, eps):
    if weight is None:
        return np.testing.assert_array_equal(actual.astype(float), heads.astype(float))
    x = heads.astype(float)
    expected = x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + eps) * weight.astype(float)
    # Rounding once is half a step. The rest is for float32's own error.
    half_step = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 2**-24}[heads.dtype.name]
    np.testing.assert_allclose(actual.astype(float), expected, rtol=half_step + 1e-6, atol=2**-25)


def expect(backend, op, arguments, **placements):
    """Query and key of the tokens. The norm's last bit is the op's own, seen through a table that rotates by zero."""
    tokens = arguments["position_ids"].shape[-1]
    heads = [arguments[name][:tokens] for name in ("query", "key")]
    weights = [arguments.get(name) for name in ("q_norm_weight", "k_norm_weight")]
    if any(weight is not None for weight in weights):
        still = np.broadcast_to(arguments["cos_sin_cache"][0], arguments["cos_sin_cache"].shape)
        results = backend.run(op, **place(backend, {**arguments, "cos_sin_cache": still}, **placements))
        results = [backend.get(result)[:tokens] for result in results]
        for result, x, weight in zip(results, heads, weights, strict=True):
            assert_normalised(result, x, weight, op.norm_eps)
        heads = results
    rotary_arguments = (*heads, arguments["position_ids"], arguments["cos_sin_cache"])
    return [backend.get(result) for result in backend.run(op.rotary, *map(backend.put, rotary_arguments))]


def assert_state(backend, op, placed, arguments, query, key, slots=None):
    """Query and key are as given, with further rows unchanged, and the caches have them at `slots`."""
    for name, rows in [("query", query), ("key", key), ("value", arguments["value"])]:
        expected = np.concatenate([rows, arguments[name][len(rows) :]])
        assert_same_bits(backend.get(placed[name]).reshape(expected.shape), expected)
    slots = arguments["slot_mapping"] if slots is None else slots
    for name, rows, scale in [("key_cache", key, "k_scale"), ("value_cache", arguments["value"], "v_scale")]:
        expected = fp8.appended(arguments[name], rows, slots, arguments.get(scale, 1.0), op.skip_slot)
        assert_same_bits(backend.get(placed[name]), expected)


def check(backend, op, arguments, **placements):
    placed = place(backend, arguments, **placements)
    query, key = backend.run(op, **placed)
    assert query is placed["query"] and key is placed["key"]
    assert_state(backend, op, placed, arguments, *expect(backend, op, arguments, **placements))
    return {name: backend.get(placed[name]) for name in ("query", "key", "key_cache", "value_cache")}


@pytest.mark.parametrize(("is_neox", "expected"), [(True, NEOX), (False, INTERLEAVED)])
def test_known_values(backend, is_neox, expected):
    x, cache = np.float32([[[1, 2, 3, 4]]]), np.zeros((2, 2, 1, 4), np.float32)
    query, key, value, table, *caches = map(backend.put, (x, x, x, fp8.rotary_table(2, 4), cache, cache))
    backend.run(RotaryAppend(FusedRotary(4, is_neox=is_neox)), query, key, value, [1], table, *caches, [3])
    for rotated in (query, key, caches[0][1, 1]):
        np.testing.assert_allclose(backend.get(rotated).ravel(), expected, atol=1e-6)
    assert backend.get(caches[1]).ravel().tolist() == [0] * 12 + [1, 2, 3, 4]


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("cache_dtype", [None, FP8], ids=str)
def test_the_heads_of_qwen3(backend, norm, cache_dtype):
    check(backend, RotaryAppend(FusedRotary(128)), step(3, (32, 8), 128, cache_dtype=cache_dtype, norm=norm))


def test_a_scale_for_each_head(backend):
    op, arguments = RotaryAppend(FusedRotary(32)), step(cache_dtype=FP8, norm=False)
    scales = {"k_scale": np.float32([0.03, 2]), "v_scale": np.float32([0.7, 0.004])}
    placed = place(backend, arguments | scales)
    backend.run(op, **placed)
    by_head = {name: scale[:, None] for name, scale in scales.items()}
    assert_state(backend, op, placed, arguments | by_head, *expect(backend, op, arguments))


@pytest.mark.parametrize("absent", ["q_norm_weight", "k_norm_weight"])
def test_a_norm_for_one_side_only(backend, absent):
    check(backend, RotaryAppend(FusedRotary(32)), {**step(), absent: None})


def test_the_norm_matches_pytorch(backend):
    torch = pytest.importorskip("torch")
    arguments = {**step(dtype=np.float32), "position_ids": np.zeros(3, np.int64)}
    result = check(backend, RotaryAppend(FusedRotary(32), norm_eps=0.25), arguments)
    x, weight = (torch.from_numpy(arguments[name]) for name in ("query", "q_norm_weight"))
    np.testing.assert_allclose(result["query"], torch.nn.functional.rms_norm(x, (32,), weight, 0.25), rtol=2e-6)


def test_the_norm_of_extreme_heads(backend):
    arguments = step(dtype=np.float16)
    # Squares that vanish or overflow in float16, and a weight with more bits than it has.
    arguments["query"][0, :3] = np.float16([0, 1e-4, 60000])[:, None]
    arguments["q_norm_weight"] = np.linspace(1, 2, 32, dtype=np.float32)
    arguments["k_norm_weight"] = np.linspace(2, 3, 32, dtype=np.float32)
    result = check(backend, RotaryAppend(FusedRotary(32)), arguments)
    assert np.isfinite(result["query"]).all() and not result["query"][0, 0].any()


def test_a_nan_stays_in_its_head(backend):
    arguments = step(cache_dtype=FP8)
    arguments["key"][1, 0, 3] = np.nan
    result = check(backend, RotaryAppend(FusedRotary(32)), arguments)
    assert np.isnan(result["key"][1, 0]).all()
    assert np.isnan(result["key"]).sum() == (fp8.as_codes(result["key_cache"]) == fp8.NAN).sum() == 32


@pytest.mark.parametrize(
    ("size", "rotary_dim", "options"),
    [
        (32, 32, {"is_neox": False, "inverse": True}),
        (32, 32, {"rounding": "eager"}),
        (32, 0, {}),
        (8, 6, {}),
        (80, 20, {"rotary_offset": 3}),
        (192, 64, {"rotary_offset": 128, "is_neox": False}),
        pytest.param(576, 64, {"rotary_offset": 512}, marks=pytest.mark.variant),
        pytest.param(32, 32, {"mrope_section": (4, 6, 6)}, marks=pytest.mark.variant),
        (32, 32, {"mrope_section": (6, 5, 5), "mrope_interleaved": True}),
    ],
    ids=str,
)
def test_every_kind_of_rotation(backend, size, rotary_dim, options):
    arguments = step(heads=(3, 1), size=size, rotary_dim=rotary_dim)
    if "mrope_section" in options:
        arguments["position_ids"] = np.arange(9).reshape(3, 3)
    check(backend, RotaryAppend(FusedRotary(size, **options)), arguments)


@seed(1)
@settings(max_examples=settings().max_examples * 2 // 3)
@given(
    tokens=st.integers(1, 9),
    heads=st.sampled_from([(4, 2), (1, 1), (9, 3)]),
    sizes=st.sampled_from([(64, 64, 64), (96, 48, 40), (6, 4, 7), (256, 128, 256)]),
    dtype=st.sampled_from(fp8.FLOATS),
    cache_dtype=st.sampled_from([None, FP8]),
    norm=st.booleans(),
    is_neox=st.booleans(),
    odd_one=st.sampled_from(["query", "key", "value", "key_cache", "value_cache", "cos_sin_cache", "k_norm_weight"]),
    gaps=st.sampled_from([1, 2, 16]),
    shift=st.sampled_from([0, 1, 4]),
    head_major=st.booleans(),
)
def test_any_shape_and_layout(
    backend, tokens, heads, sizes, dtype, cache_dtype, norm, is_neox, odd_one, gaps, shift, head_major
):
    size, rotary_dim, value_size = sizes
    arguments = step(tokens, heads, size, dtype, cache_dtype, rotary_dim, value_size, norm)
    arguments["slot_mapping"] = arguments["slot_mapping"].astype(np.int32) - 1
    placements = {"query": {"order": (1, 0, 2)}, "key_cache": {"order": (0, 2, 1, 3)}} if head_major else {}
    placements.setdefault(odd_one, {}).update(gaps=gaps, shift=shift)
    check(backend, RotaryAppend(FusedRotary(size, is_neox=is_neox)), arguments, **placements)
    backend.check_guards()


def test_flat_slices_of_a_packed_qkv_buffer(backend):
    op, arguments = RotaryAppend(FusedRotary(32)), step()
    qkv = backend.put(np.hstack([arguments[name].reshape(3, -1) for name in ("query", "key", "value")]))
    placed = place(backend, arguments) | {"query": qkv[:, :128], "key": qkv[:, 128:192], "value": qkv[:, 192:]}
    backend.run(op, **placed)
    assert_state(backend, op, placed, arguments, *expect(backend, op, arguments))


@pytest.mark.parametrize("slots", [[-1, 5, -(2**40)], [0, 5, 2], [5], []], ids=str)
def test_padding_is_rotated_and_not_stored(backend, slots):
    check(backend, RotaryAppend(FusedRotary(32), skip_slot=0), {**step(), "slot_mapping": np.array(slots, np.int64)})


@pytest.mark.parametrize("tokens", [0, 2])
def test_rows_past_the_positions_are_ignored(backend, tokens):
    arguments = step()
    arguments |= {name: arguments[name][:tokens] for name in ("position_ids", "slot_mapping")}
    check(backend, RotaryAppend(FusedRotary(32)), arguments)


def test_enough_tokens_to_fill_the_emulator(backend):
    check(backend, RotaryAppend(FusedRotary(128)), step(131, (5, 2), 128))


@pytest.mark.parametrize("cache_dtype", [None, FP8], ids=str)
@pytest.mark.parametrize(("tokens", "heads", "size"), [(1031, (32, 8), 128), (6007, (9, 3), 64), (4999, (7, 1), 80)])
def test_many_tokens(gpu_backend, tokens, heads, size, cache_dtype):
    check(gpu_backend, RotaryAppend(FusedRotary(size)), step(tokens, heads, size, cache_dtype=cache_dtype))


@seed(1)
@given(
    st.sampled_from([("position_ids", value) for value in (16, -1, 2**32 + 1, -(2**63))])
    | st.sampled_from([("slot_mapping", value) for value in (8, 2**31, 2**32 + 1, 2**63 - 1)]),
    st.integers(0, 2),
)
def test_a_token_with_a_bad_index_is_left_alone(backend, fault, token):
    name, value = fault
    op, arguments = RotaryAppend(FusedRotary(32)), step()
    query, key = expect(backend, op, arguments)
    arguments[name][token] = value
    placed = place(backend, arguments)
    with pytest.raises(IndexError, match=f"{name} holds {value} at token {token}"):
        backend.run(op, **placed)
    skipped = np.arange(3) == token if backend.on_device else np.ones(3, bool)
    query[skipped], key[skipped] = arguments["query"][skipped], arguments["key"][skipped]
    assert_state(backend, op, placed, arguments, query, key, np.where(skipped, -1, arguments["slot_mapping"]))
    backend.check_guards()


@pytest.mark.parametrize("norm", [False, True])
def test_no_token_count_changes_the_module(norm):
    op, arguments = RotaryAppend(FusedRotary(128)), step(1, (32, 8), 128, norm=norm)
    plans = []
    for tokens in (1, 2, 3, 7, 64, 129, 1000, 20000):
        for name in ("query", "key", "value", "position_ids", "slot_mapping"):
            arguments[name] = np.empty((tokens, *arguments[name].shape[1:]), arguments[name].dtype)
        plans.append(op.plan(**arguments))
    assert len({plan._module for plan in plans}) == 1


def test_bad_options():
    with pytest.raises(TypeError, match=r"^rotary is .* FusedRotary"):
        RotaryAppend(128)
    with pytest.raises(ValueError, match=r"^norm_eps is -1"):
        RotaryAppend(FusedRotary(32), norm_eps=-1)
    with pytest.raises(TypeError, match=r"^skip_slot is '0'"):
        RotaryAppend(FusedRotary(32), skip_slot="0")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key": None}, TypeError, "^key is None"),
        ({"key": np.zeros((3, 2, 32), np.float16)}, TypeError, "^key has dtype float16"),
        ({"value": np.zeros((3, 2, 32), np.float32)}, TypeError, "^value has dtype float32"),
        ({"query": np.zeros((2, 4, 32), BFLOAT16)}, ValueError, "^query has"),
        ({"query": np.zeros((3, 100), BFLOAT16)}, ValueError, r"^query has shape \[3, 100\]"),
        ({"value": np.zeros((2, 2, 32), BFLOAT16)}, ValueError, "^value has"),
        ({"key_cache": np.zeros((2, 4, 2, 16), BFLOAT16)}, ValueError, "^key(_cache)? has shape"),
        ({"slot_mapping": [0, 1, 2, 3]}, ValueError, "^slot_mapping has"),
        ({"q_norm_weight": np.ones(128, BFLOAT16)}, ValueError, r"^q_norm_weight has shape \[128\], but needs \[32\]"),
        ({"k_norm_weight": np.ones(32, np.int32)}, TypeError, "^k_norm_weight has dtype int32"),
        ({"cos_sin_cache": fp8.rotary_table(16, 34)}, ValueError, r"^cos_sin_cache has shape \[16, 34\]"),
        ({"k_scale": 2.0}, ValueError, "^k_scale"),
    ],
)
def test_bad_input(change, error, message):
    arguments = step() | change
    before = arguments["query"].copy()
    with pytest.raises(error, match=message):
        RotaryAppend(FusedRotary(32))(**arguments)
    assert_same_bits(arguments["query"], before)
