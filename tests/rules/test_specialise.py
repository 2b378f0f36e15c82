"""An op remembers its calls as generated code, which has to do all that checking and planning each call would."""

import dataclasses
import functools
import gc
import itertools
import math
import operator
import random
import weakref

import numpy as np
import pytest
import samples

import cuops
from cuops._arrays import Layout
from cuops._core import Op, specialise
from cuops._core.call import Call
from cuops._core.symbols import Trace
from cuops._runtime.device import DEVICES
from cuops._runtime.faults import FaultRecord
from cuops._runtime.plan import H100

RECORD = np.zeros(16, np.uint8)
FAULTS = FaultRecord(RECORD.ctypes.data, 16)
NEW_ADDRESS = 2**40


class Recorder:
    """An H100 that runs nothing, and notes each launch."""

    gpu, faults = H100, FAULTS

    def __init__(self):
        self.launches, self.compiled = [], set()

    def tensor_map_encoder(self, itemsize, rank):
        return lambda *arguments: hash(arguments).to_bytes(128, "little", signed=True)

    def compile(self, plans):
        self.compiled |= {plan._module for plan in plans}

    def load(self, plan):
        return lambda *arguments: self.launches.append((plan._module, plan.kernel, *arguments))

    def synchronize(self):
        pass


class Arrays:
    """Makes arrays of one library that pass for a GPU's, and are never read."""

    def __init__(self, library, monkeypatch):
        self.recorder = Recorder()
        monkeypatch.setitem(DEVICES, 0, self.recorder)
        monkeypatch.setattr(library, "stream", lambda device: 7)
        monkeypatch.setattr(library, "scratch", lambda size, device: (None, NEW_ADDRESS + size))
        monkeypatch.setattr(library, "allocator", lambda dtype, device: lambda *axes: self.view(dtype, *axes, 0))

    def like(self, sample, shapes=None, *, gap=0, shift=0):
        """The sample's call on dense arrays of the shapes of its own, or with `gap` elements after each first row."""
        arrays = {}
        for slot, (name, array) in enumerate(sample.arrays.items()):
            shape, free = (shapes or {}).get(name, array.shape), name not in sample.aligned
            strides = list(Layout.new("", "uint8", shape).strides)
            strides[0] += gap * (free and len(shape) > 1)
            arrays[name] = self.view(
                array.dtype.name, shape, strides, (slot + 1) * 2**12 + shift * free * array.itemsize
            )
        return sample.replace(**arrays)

    def with_tokens(self, name, tokens, **placement):
        sample = samples.small(name)
        shapes = {}
        for argument, axis in sample.token_axes.items():
            shape = sample.arrays[argument].shape
            shapes[argument] = (*shape[:axis], tokens, *shape[axis + 1 :])
        if name == "merge":
            shapes["cu_seq_q"] = (tokens + 1,)
        placed = self.like(sample, shapes, **placement)
        placed.tokens = tokens
        return placed

    def outcome(self, call):
        """The launches and the shapes of the results, or the error."""
        self.recorder.launches.clear()
        try:
            result = call()
        except (TypeError, ValueError, NotImplementedError) as error:
            assert not self.recorder.launches
            return repr(error)
        results = result if isinstance(result, tuple) else [result]
        return list(self.recorder.launches), [getattr(array, "shape", None) for array in results]


class CuPyArrays(Arrays):
    def __init__(self, monkeypatch):
        self.cupy = pytest.importorskip("cupy")
        from cuops._arrays.cupy_arrays import CUPY

        super().__init__(CUPY, monkeypatch)

    def view(self, dtype, shape, strides, offset, device=0):
        dtype = np.dtype("uint8" if dtype == "float8_e4m3fn" else dtype)
        memory = self.cupy.cuda.MemoryPointer(self.cupy.cuda.UnownedMemory(2**32, 2**32, None, device), offset)
        return self.cupy.ndarray(shape, dtype, memory, tuple(stride * dtype.itemsize for stride in strides))


class TorchArrays(Arrays):
    def __init__(self, monkeypatch):
        self.torch = pytest.importorskip("torch")
        from cuops._arrays.torch_arrays import TORCH

        self.storage = self.torch.empty(2**33, dtype=self.torch.uint8).untyped_storage()  # never touched
        describe = TORCH.describe
        monkeypatch.setattr(TORCH, "describe", lambda name, array: describe(name, array)._replace(device=0))
        super().__init__(TORCH, monkeypatch)

    def view(self, dtype, shape, strides, offset):
        empty = self.torch.empty(0, dtype=getattr(self.torch, dtype))
        return empty.set_(self.storage, offset // empty.itemsize, tuple(shape), tuple(strides))


@pytest.fixture(params=[CuPyArrays, TorchArrays])
def arrays(request, monkeypatch):
    return request.param(monkeypatch)


@pytest.fixture
def checks(monkeypatch):
    """Grows by one for each call that is checked."""
    counted, check = [], Call.__init__
    monkeypatch.setattr(Call, "__init__", lambda *arguments: counted.append(None) or check(*arguments))
    return counted


def afresh(arrays, call):
    """The outcome of a call that is the op's first, and so has no symbols but its addresses."""
    specialise.forget_calls()
    return arrays.outcome(call)


@pytest.mark.parametrize("name", samples.KERNEL_NAMES)
def test_remembered_calls_launch_what_first_calls_do(arrays, name):
    rng = random.Random(name)
    counts = [5, 5, 6, 0, 1, 2, 33, 64, 65, 129, 257, 1100, 2500, 9000, 70000, *rng.choices(range(3000), k=10)]
    calls = [arrays.with_tokens(name, tokens) for tokens in counts]
    calls += [
        arrays.with_tokens(name, tokens, gap=rng.choice([0, 2, 8]), shift=rng.choice([0, 1])) for tokens in counts
    ]
    calls = [call.replace(**{key: calls[0].arrays[key] for key in call.held}) for call in calls]
    expected = [afresh(arrays, call) for call in calls]
    assert all(launches for launches, _ in expected[:3])
    specialise.forget_calls()
    for _ in range(2):
        assert [arrays.outcome(call) for call in calls] == expected


@pytest.mark.parametrize("name", samples.KERNEL_NAMES)
def test_remembered_calls_refuse_what_first_calls_do(arrays, name):
    sample, calls = samples.small(name), []
    for argument, array in sample.arrays.items():
        for axis, step in itertools.product(range(array.ndim), (-1, 1)):
            shape = [length + step * (index == axis) for index, length in enumerate(array.shape)]
            calls.append(arrays.like(sample, {argument: tuple(shape)}))
    expected = [afresh(arrays, call) for call in calls]
    for tokens in (3, 4, sample.tokens):
        arrays.with_tokens(name, tokens)()
    assert [arrays.outcome(call) for call in calls] == expected


@pytest.mark.parametrize("name", samples.KERNEL_NAMES)
def test_new_token_counts_are_not_checked_and_leave_nothing(arrays, checks, name):
    for tokens in [*range(4000, 0, -7), 1, 2]:
        arrays.with_tokens(name, tokens)()
    traces = len(checks)
    assert traces <= 24
    for tokens in range(3995, 0, -7):
        arrays.with_tokens(name, tokens)()
    assert len(checks) <= traces + 2


@pytest.mark.parametrize("name", samples.names_with("has_plan"))
def test_warm_up_compiles_what_any_token_count_needs(arrays, name):
    placed = arrays.with_tokens(name, 5)
    assert placed(placed.op.warm_up) is None
    assert not arrays.recorder.launches
    compiled = set(arrays.recorder.compiled)
    for tokens in [*range(1, 300, 9), *range(300, 20000, 331), 70000]:
        arrays.with_tokens(name, tokens)()
    assert {launch[0] for launch in arrays.recorder.launches} <= compiled
    assert len(compiled) <= 11


def test_numbers_vary_without_a_check(arrays, checks):
    placed = arrays.with_tokens("cache_append_fp8", 5)
    calls = [placed.replace(v_scale=scale) for scale in (0.5, 0.25, 3.0, 0.0, math.nan, 10**400, 7.0, np.float32(2))]
    expected = [afresh(arrays, call) for call in calls]
    assert [each.startswith("ValueError('v_scale") for each in expected[3:6]] == [True] * 3
    assert [arrays.outcome(call) for call in calls] == expected
    checks.clear()
    placed.replace(v_scale=9.0)()
    assert not checks


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("attention", "scale"),
        ("paged_mixed_fp8", "softcap"),
        ("latent_decode", "scale"),
        ("rms_norm", "eps"),
        ("gated_gelu", "limit"),
        ("rotary_append_norm", "norm_eps"),
    ],
)
def test_float_settings_vary_without_a_check(arrays, checks, name, setting):
    placed, values = arrays.with_tokens(name, 50), [0.5, 0.25, 1e-30, *np.linspace(0.1, 9, 600).tolist()]
    calls = [functools.partial(placed, dataclasses.replace(placed.op, **{setting: value})) for value in values]
    expected = [afresh(arrays, call) for call in calls[:5]]
    assert expected[0] != expected[1]
    specialise.forget_calls(), checks.clear()
    assert [arrays.outcome(call) for call in calls][:5] == expected
    assert len(checks) <= 3


def test_equal_ops_share_their_calls_and_hold_no_array(arrays, checks):
    placed = arrays.with_tokens("rotary", 5)
    placed(cuops.FusedRotary(128))
    placed(cuops.FusedRotary(128))
    assert len(checks) == 1
    alive = weakref.ref(placed.arrays["query"])
    del placed
    gc.collect()
    assert alive() is None


def test_what_is_remembered_is_bounded(arrays, monkeypatch):
    monkeypatch.setattr(specialise, "MAX_LAUNCHERS", 3)
    monkeypatch.setattr(specialise, "MAX_SPECIALISATIONS", 2)
    op = cuops.BlockQuant()
    for leading, columns in itertools.product(range(4), range(1, 9)):
        shape = (1,) * leading + (2, columns)
        op(arrays.view("float32", shape, Layout.new("", "uint8", shape).strides, 0))
    assert [len(each.launchers) for each in op._specialisations._by_key.values()] == [3, 3]


def test_argument_named_values_does_not_hide_the_calls_values(monkeypatch):
    arrays, many = TorchArrays(monkeypatch), cuops.MergeStates(lse_layout="TH", lse_base="e").many
    placed = arrays.with_tokens("merge_states_many", 5)
    values, lses = placed.arrays.values()
    out = tuple(array.new_empty(array.shape[1:]) for array in (values, lses))
    before = values._version
    for calls in (1, 2):
        many(values, lses, out=out)
        assert [array._version for array in (values, *out)] == [before, calls, calls]


def test_stride_that_fits_no_field_is_refused(monkeypatch):
    arrays = TorchArrays(monkeypatch)
    placed = arrays.with_tokens("rotary", 1).replace(position_ids=arrays.view("int64", (1,), (2**62,), 0))
    assert "no kernel can take" in arrays.outcome(placed)


@pytest.mark.parametrize(
    ("name", "shapes", "argument"),
    [
        ("cache_append", dict.fromkeys(["key_cache", "value_cache"], (1, 2**32 + 4, 2, 128)), "key_cache"),
        ("rotary", {"query": (5, 2**24, 128)}, "query"),
        ("rotary_append_fp8", {"query": (5, 2**24, 128)}, "query"),
        ("inverse_rope_quant", {"o": (5, 2**24, 128)}, "o"),
        ("merge_states", dict.fromkeys(["value_a", "value_b"], (5, 4, 2**30 + 4)), "value_a"),
        ("fp8_einsum", {"w": (2, 2**31, 256), "w_scales": (2, 2**24, 2)}, "w"),
    ],
)
def test_size_that_fits_no_constant_is_refused(monkeypatch, name, shapes, argument):
    arrays = CuPyArrays(monkeypatch)
    assert arrays.outcome(arrays.like(samples.make(name), shapes)).startswith(f"ValueError('{argument} has shape")


def test_merge_of_a_head_that_fits_no_constant_is_refused(monkeypatch):
    arrays, size = CuPyArrays(monkeypatch), 2**30 + 4
    placed = arrays.like(samples.make("merge"), dict.fromkeys(["encoder_res", "decoder_res"], (5, 1, size)))
    assert "encoder_res has shape" in arrays.outcome(lambda: placed(cuops.MergePrefillDecode(1, size)))


def test_cupy_array_on_another_gpu_is_noticed(monkeypatch):
    arrays = CuPyArrays(monkeypatch)
    placed = arrays.with_tokens("rotary", 5)
    placed()
    assert "on GPU 1" in arrays.outcome(placed.replace(position_ids=arrays.view("int64", (5,), (1,), 0, device=1)))


# What PyTorch has besides shapes and strides


def resized(tensor, size):
    view = tensor.repeat(2, 1, 1)[len(tensor) :]
    view.untyped_storage().resize_(size)
    return view


CHANGES = {
    "dtype": lambda t, key: key.float(),
    "axes": lambda t, key: key.flatten(1),
    "no axes": lambda t, key: key[0, 0, 0],
    "device": lambda t, key: key.to("meta"),
    "gradient": lambda t, key: key.clone().requires_grad_(),
    "negated": lambda t, key: t._neg_view(key),
    "freed": lambda t, key: resized(key, 0),
    "shrunk": lambda t, key: resized(key, 2 * key.nbytes - 1),
    "sparse": lambda t, key: key.to_sparse(),
    "compressed": lambda t, key: key.flatten(1).to_sparse_csr(),
    "nested": lambda t, key: t.nested.nested_tensor(list(key)),
    "library": lambda t, key: key.half().numpy(),
    "absent": lambda t, key: None,
}


@pytest.fixture(params=["guard", "no guard"])
def tensors(request, monkeypatch):
    arrays = TorchArrays(monkeypatch)
    if request.param == "no guard":
        monkeypatch.delattr(arrays.torch._C._dynamo.guards, "TensorGuards")
    return arrays


@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, about sparse and nested tensors
@pytest.mark.parametrize("counts", [(5,), (4, 5)], ids=["fixed", "varying"])
@pytest.mark.parametrize("change", CHANGES)
def test_changed_tensor_is_noticed(tensors, change, counts):
    placed = tensors.with_tokens("rotary", 5)
    changed = placed.replace(key=CHANGES[change](tensors.torch, placed.arrays["key"]))
    expected = afresh(tensors, changed)
    assert isinstance(expected, str) != (change in ("axes", "absent"))
    for tokens in counts:
        tensors.with_tokens("rotary", tokens)()
    assert tensors.outcome(changed) == expected


def test_one_tensor_in_two_places(tensors):
    placed = tensors.with_tokens("merge_states", 5)
    twice = placed.replace(value_b=placed.arrays["value_a"])
    expected = [afresh(tensors, call) for call in (twice, placed)]
    assert [tensors.outcome(call) for call in (twice, placed, twice, placed)] == 2 * expected
    rotary = tensors.with_tokens("rotary", 5)
    rotary()
    assert "same address" in tensors.outcome(rotary.replace(key=rotary.arrays["query"][:, :2]))


def test_repeat_is_matched_in_each_mode_and_counts_versions(tensors, monkeypatch):
    placed, torch = tensors.with_tokens("rotary", 5), tensors.torch
    modes = torch.enable_grad, torch.no_grad, torch.inference_mode
    for repeat in range(2):
        for mode in modes:
            before = placed.arrays["query"]._version
            with mode():
                placed()
            assert placed.arrays["query"]._version == before + 1
        if not repeat:
            monkeypatch.delattr(Op, "_run_unmatched")


def test_modes_see_a_call_that_is_remembered(tensors):
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx

    placed, torch = tensors.with_tokens("rotary", 5), tensors.torch
    with torch.no_grad():
        recorded = placed.replace(key=placed.arrays["key"].clone().requires_grad_())
        recorded()
    assert "requires a gradient" in tensors.outcome(recorded)
    placed()
    for pre_dispatch in (False, True, False, True):
        assert "cuops.FusedRotary_" in make_fx(lambda: placed() and None, pre_dispatch=pre_dispatch)().code
    with forward_ad.dual_level():
        key = forward_ad.make_dual(placed.arrays["key"].clone(), placed.arrays["key"].clone())
        assert "key has a tangent" in tensors.outcome(placed.replace(key=key))
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda query: placed.replace(query=query)()[0], placed.arrays["query"])


def test_trace_holds_just_where_the_code_takes_the_same_way():
    def code(a, b):
        unused = a * 1000  # noqa: F841
        return (7 - a) % 5 + len(range(b)) if a > 2 * b and a % 3 else max(abs(a), 20 // (b + 9)) - 1

    def way(a, b):
        return b if a > 2 * b and a % 3 else (a > 2 * b, abs(a) < 20 // (b + 9))

    pairs = list(itertools.product(range(-4, 9), range(-2, 3)))
    for pair in pairs:
        trace = Trace()
        result = code(*[trace.input(name, value) for name, value in zip("ab", pair, strict=True)])
        function = trace.define("f", "ab", [f"return {result.name}"])
        assert "1000" not in function.source
        assert [function(*other) for other in pairs] == [code(*o) if way(*o) == way(*pair) else None for o in pairs]


@pytest.mark.parametrize("compare", [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne])
def test_comparisons_with_numbers_become_one_range(compare):
    def code(n):
        return compare((n * 3 + 4) // 5 - 1, 2), bool(n - 9)

    for value in range(-3, 14):
        trace = Trace()
        outcome = code(trace.input("n", value))
        function = trace.define("f", "n", ["return True"])
        assert function.source.count("if ") == 1
        accepted = [n for n in range(-30, 30) if function(n)]
        assert value in accepted
        assert all(code(n) == outcome for n in accepted)
        assert all(code(n) != outcome for n in (accepted[0] - 1, accepted[-1] + 1) if -30 <= n < 30)
