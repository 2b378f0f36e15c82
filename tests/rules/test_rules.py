"""The rules that hold for every op, on the calls of samples.py."""

import copy
import dataclasses
import inspect
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import samples
from backends import CuPy, Emulator, NumPy, Torch, TorchCpu, assert_same_bits, run_python

import cuops
from cuops._core import OPS

WHOLE_PAGES = ("latent_append_v4", "index_append", "index_scores", "index_scores_mixed", "indexer", "indexer_to_slots")
"""The samples with a cache whose scales lie at the end of each page."""

pytestmark = pytest.mark.variant("emulator_backwards")  # each op's own tests run its threads in both orders
slow_on_the_emulator = pytest.mark.variant("emulator")
every_op = pytest.mark.parametrize("name", samples.NAMES)
ops_that_write = pytest.mark.parametrize("name", samples.names_with("written"))
ops_with_indices = pytest.mark.parametrize("name", samples.names_with("indices"))
ops_with_plans = pytest.mark.parametrize("name", samples.names_with("has_plan"))
op_classes = pytest.mark.parametrize(
    "name", [name for name in samples.NAMES if not inspect.isfunction(samples.make(name).op)]
)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def torch_backend(request):
    backend = TorchCpu() if request.param == "cpu" else Torch()
    if problem := backend.problem():
        pytest.skip(problem)
    yield backend
    backend.check_guards()


def assert_unchanged(placed, get, names=None):
    for name in names or placed.arrays:
        assert_same_bits(get(placed.arrays[name]), placed.origin.arrays[name])


def assert_refused(sample, error, message, **change):
    """The NumPy sample raises with these arguments, even after a good call, and has written nothing by then."""
    placed = sample.map(np.copy)
    sample.map(np.copy)(placed.op)
    with pytest.raises(error, match=message):
        placed.replace(**change)()
    assert_unchanged(placed, np.asarray)


def naming(argument):
    """Matches an argument's name. Where a sample writes in place through `out`, it may go by that name."""
    argument = argument.partition("[")[0]  # a member of a pair may go by the pair's name
    return rf"\b({argument}|out)\b" if argument in ("value_a", "lse_a") else rf"\b{argument}\b"


def test_samples_cover_every_op():
    exported = {kind for kind in map(cuops.__dict__.get, cuops.__all__) if inspect.isclass(kind)}
    sampled = {type(samples.make(name).op) for name in samples.NAMES}
    assert {kind for kind in exported if "__call__" in vars(kind)} <= sampled


# Arrays


@every_op
def test_result_is_numpys_and_inputs_are_unchanged(backend, name):
    placed = samples.make(name).on(backend)
    result = backend.run(placed)
    if type(backend) is not NumPy:  # which the ops' own tests hold to their oracles
        placed.check(result, backend.get)
    assert_unchanged(placed, backend.get, [argument for argument in placed.arrays if argument not in placed.written])


@every_op
def test_any_strides_and_alignment(backend, name):
    placed = samples.make(name).on(backend, gaps=1, shift=1)
    placed.check(backend.run(placed), backend.get)


@pytest.mark.parametrize("name", [name for name in samples.NAMES if name not in WHOLE_PAGES])
def test_transposed_views(backend, name):
    sample = samples.make(name)
    placed = sample.map(lambda array: backend.put(array, order=[*range(array.ndim - 2, -1, -1), array.ndim - 1]))
    placed.check(backend.run(placed), backend.get)


@every_op
def test_one_op_on_other_arrays_and_sizes_gives_the_same_bits(backend, name):
    """A prepared call is used again, and has to hold on to nothing of the arrays that it was prepared for."""
    op, results = samples.make(name).on(backend).op, []
    for tokens in (5, 2, 5):
        placed = samples.make(name, tokens).on(backend)
        result = backend.run(placed, op)
        placed.check(result, backend.get)
        results.append(placed.outputs(result))
    for first, again in zip(results[0], results[2], strict=True):
        assert_same_bits(backend.get(again), backend.get(first))


@every_op
def test_zero_tokens(backend, name):
    placed = samples.make(name, 0).on(backend)
    result = backend.run(placed)
    assert [tuple(array.shape) for array in placed.outputs(result)] == [array.shape for array in placed.expected()]
    assert not any(backend.get(array).any() for array in placed.new_arrays(result))  # a weight's gradient is 0
    assert_unchanged(placed, backend.get)


@ops_with_indices
@pytest.mark.parametrize("form", ["list", *(pytest.param(f, marks=slow_on_the_emulator) for f in ("int32", "int64"))])
def test_forms_of_indices(backend, name, form):
    def convert(array):
        return array.tolist() if form == "list" else backend.put(array.astype(form)[..., None], gaps=2)[..., 0]

    sample = samples.make(name)
    as_given = next(iter(sample.arrays)) if form == "list" else None  # or the call would not be on this backend
    placed = sample.on(backend).replace(
        **{key: convert(sample.arrays[key]) for key in sample.indices if key != as_given}
    )
    placed.check(backend.run(placed), backend.get)


def test_lists_alone_give_numpy():
    assert type(cuops.AttnMaskQ()([0, 1], (0, 2))) is np.ndarray


@every_op
def test_first_array_chooses_the_library(torch_backend, name):
    other = CuPy() if torch_backend.on_device else NumPy()
    sample = samples.make(name)
    first, array = next(iter(sample.arrays.items()))
    for leader, rest in ((torch_backend, other), (other, torch_backend)):
        placed = sample.on(rest).replace(**{first: leader.put(array)})
        kind = type(placed.arrays[first])
        result = leader.run(placed)
        assert all(type(new) is kind for new in placed.new_arrays(result))
        placed.check(result, lambda a: (torch_backend if hasattr(a, "data_ptr") else other).get(a))


class Guest:
    """An array of a library that cuops has never heard of."""

    def __init__(self, array):
        self.array = array
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldGuest(Guest):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@every_op
@pytest.mark.parametrize("kind", [Guest, OldGuest])
def test_dlpack_guests(torch_backend, name, kind):
    home = CuPy() if torch_backend.on_device else NumPy()
    placed = samples.make(name).on(torch_backend, gaps=8).map(kind)
    placed.check(home.run(placed), lambda a: torch_backend.get(a.array) if isinstance(a, Guest) else home.get(a))


@pytest.mark.gpu
def test_guest_can_read_at_once_what_an_op_wrote():
    library, home = Torch(), CuPy()
    if problem := library.problem():
        pytest.skip(problem)
    with library.side_stream(), home.side_stream():
        warm, placed = (samples.make("rotary").on(library).map(Guest) for _ in range(2))
        warm()
        home.stall()
        placed.check(placed(), lambda guest: library.get(guest.array))


@pytest.mark.parametrize("name", [name for name in samples.NAMES if "out" in samples.make(name).written])
def test_out_is_returned_itself(backend, name):
    placed = samples.make(name).on(backend)
    result = backend.run(placed)
    assert (result[0] if isinstance(result, tuple) else result) is placed.arrays["out"]


@every_op
def test_version_counters_of_written_tensors_alone_are_bumped(torch_backend, name):
    placed = samples.make(name).on(torch_backend)
    for _ in range(2):
        before = {argument: tensor._version for argument, tensor in placed.arrays.items()}
        placed()
        assert {key for key, tensor in placed.arrays.items() if tensor._version > before[key]} == set(placed.written)


@ops_that_write
def test_inference_tensors(torch_backend, name):
    """They have no version counter."""
    import torch

    with torch.inference_mode():
        placed = samples.make(name).on(torch_backend)
        placed.check(torch_backend.run(placed), torch_backend.get)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@every_op
def test_inputs_may_be_read_only(name):
    sample = samples.make(name)
    inputs = {key: read_only(array) for key, array in sample.arrays.items() if key not in sample.written}
    placed = sample.map(np.copy).replace(**inputs)
    placed.check(placed(), np.asarray)


def inputs_with_token_rows(sample):
    return {key: axis for key, axis in sample.token_axes.items() if key not in (*sample.written, *sample.indices)}


@pytest.mark.parametrize("name", [name for name in samples.NAMES if inputs_with_token_rows(samples.make(name))])
def test_inputs_may_be_broadcast(backend, name):
    sample, repeated, views = samples.make(name), {}, {}
    for key, axis in inputs_with_token_rows(sample).items():
        array = sample.arrays[key]
        one = np.take(array, [0], axis)
        repeated[key] = np.repeat(one, array.shape[axis], axis)
        strides = [0 if i == axis else stride // one.itemsize for i, stride in enumerate(one.strides)]
        backend.write(buffer := backend.buffer(one.nbytes), 0, one.ravel().view(np.uint8))
        views[key] = backend.view(buffer, array.dtype, array.shape, strides, 0)
    placed = sample.replace(**repeated).on(backend).replace(**views)
    placed.check(backend.run(placed), backend.get)


# Errors


@ops_that_write
def test_written_array_may_not_be_read_only(name):
    sample = samples.make(name)
    for key in sample.written:
        assert_refused(sample, ValueError, f"{naming(key)}.*read-only", **{key: read_only(sample.arrays[key])})


def test_written_guest_may_not_be_read_only():
    sample = samples.make("rotary_mrope")
    assert_refused(sample, ValueError, "key is read-only", key=Guest(read_only(sample.arrays["key"])))


@ops_that_write
def test_written_array_may_not_be_broadcast(name):
    sample = samples.make(name)
    for key in sample.written:
        array = sample.arrays[key].copy()
        strides = list(array.strides)
        strides[sample.token_axes.get(key, 0)] = 0
        broadcast = np.ndarray(array.shape, array.dtype, array, strides=strides)
        assert_refused(sample, ValueError, f"{naming(key)}.*broadcast", **{key: broadcast})


@ops_that_write
def test_written_array_may_not_start_where_another_does(name):
    sample = samples.make(name)
    for key in sample.written:
        for other in [other for other in sample.arrays if other != key]:
            if (key, other) in (("value_a", "value_b"), ("lse_a", "lse_b")):
                continue  # MergeStates may write over either side
            if key == "out" and other in ("x", "gate", "up"):
                continue  # RmsNorm and GatedActivation may work in place
            memory = np.zeros(sample.arrays[key].nbytes + sample.arrays[other].nbytes, np.uint8)
            shared = {k: np.ndarray(sample.arrays[k].shape, sample.arrays[k].dtype, memory) for k in (key, other)}
            assert_refused(sample, ValueError, f"{naming(key)}.*same address|same address.*{naming(key)}", **shared)
            assert not memory.any()


@every_op
@pytest.mark.parametrize("thing", ["text", 1.5, {}, [[0.5]], None], ids=repr)
def test_wrong_kind_of_object(name, thing):
    sample = samples.make(name)
    optional = ("out", "attn_mask_kv", "k_scale", "q_norm_weight", "k_norm_weight", "sinks", "lengths")
    optional += ("d_sum", "d_lse", "alibi_slopes")
    optional += ("norm_weight", "residual", "second_weight", "first_bias") * name.startswith("decode_linear")
    optional += ("cu_seqlens_q", "tree_mask") * name.startswith(("attention", "paged", "index"))
    optional += ("weight", "residual", "up") * name.startswith(("rms_norm", "gated"))
    numbers = ("k_scale", "temperature", "top_p", "min_p")
    for key in sample.arrays:
        allowed = key in optional or (key == "key" and isinstance(sample.op, cuops.FusedRotary))
        if not ((thing is None and allowed) or (thing == 1.5 and key in numbers)):
            assert_refused(sample, TypeError, naming(key), **{key: thing})


@every_op
def test_wrong_dtype(name):
    sample = samples.make(name)
    for key, array in sample.arrays.items():
        assert_refused(sample, TypeError, f"(?=.*{naming(key)})(?=.*int16)", **{key: np.zeros(array.shape, np.int16)})
        if array.itemsize > 1 and array.dtype.kind in "if":
            assert_refused(sample, TypeError, naming(key), **{key: array.astype(array.dtype.newbyteorder())})


@every_op
def test_wrong_number_of_axes(name):
    sample = samples.make(name)
    for key, array in sample.arrays.items():
        if key != "k_scale":  # which may have any shape with one element
            assert_refused(sample, ValueError, naming(key), **{key: np.zeros((), array.dtype)})
        if key not in ("x", "gate") and (name, key) != ("dequantize", "values"):  # which may have any leading axes
            assert_refused(sample, ValueError, naming(key), **{key: np.zeros((2, 2, 2, *array.shape), array.dtype)})


@every_op
def test_last_axis_of_data_has_to_be_contiguous(name):
    sample = samples.make(name)
    for key, array in sample.arrays.items():
        if key == "d_out" and "attention" in name:
            continue  # which may have any strides
        if (array.shape[-1] >= 64 and key not in sample.indices) or (key == "out" and array.dtype != np.int64):
            assert_refused(sample, ValueError, naming(key), **{key: np.repeat(array, 2, -1)[..., ::2]})


@ops_with_indices
@pytest.mark.parametrize(
    ("values", "error"), [([[0], [1, 2]], ValueError), ([2**63], TypeError), ([2**70], TypeError), ([True], TypeError)]
)
def test_bad_lists(name, values, error):
    sample = samples.make(name)
    for key in sample.indices:
        assert_refused(sample, error, naming(key), **{key: values})


@pytest.mark.parametrize("name", [name for name in samples.NAMES if len(samples.make(name).arrays) > 1])
@pytest.mark.parametrize("kind", [Emulator, *(pytest.param(kind, marks=pytest.mark.gpu) for kind in (CuPy, Torch))])
def test_arrays_have_to_be_on_one_device(name, kind):
    backend, sample = kind(), samples.make(name)
    if problem := backend.problem():
        pytest.skip(problem)
    placed = sample.on(backend)
    for key, array in sample.arrays.items():
        with pytest.raises(ValueError, match=r"(?=.*host memory)(?=.*GPU)"):
            placed.replace(**{key: array})()
        assert_refused(sample, ValueError, naming(key), **{key: placed.arrays[key]})
    assert_unchanged(placed, backend.get)


def test_tensors_without_dense_data():
    torch, sample = pytest.importorskip("torch"), samples.make("rotary_mrope")
    table = torch.from_numpy(sample.arrays["cos_sin_cache"])
    assert_refused(sample, TypeError, "cos_sin_cache needs to be a dense", cos_sin_cache=table.to_sparse())
    assert_refused(sample, ValueError, "cos_sin_cache is on the device meta", cos_sin_cache=table.to("meta"))
    assert_refused(sample, ValueError, "cos_sin_cache is a negated view", cos_sin_cache=torch._neg_view(table))


# Ops as values


@op_classes
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda op: pickle.loads(pickle.dumps(op))])
def test_used_ops_can_be_copied_and_pickled(name, duplicate):
    used, placed = (samples.make(name).map(np.copy) for _ in range(2))
    used()
    twin = duplicate(used.op)
    assert repr(twin) == repr(used.op)
    placed.check(placed(twin), np.asarray)


@pytest.mark.gpu
@op_classes
def test_ops_that_have_run_on_a_gpu_can_be_pickled(name):
    backend = CuPy()
    used, placed = (samples.make(name).on(backend) for _ in range(2))
    backend.run(used)
    placed.check(backend.run(placed, pickle.loads(pickle.dumps(used.op))), backend.get)


@op_classes
def test_repr_is_the_constructor_call(name):
    sample = samples.make(name)
    sample()
    text = repr(sample.op)
    assert re.fullmatch(rf"{type(sample.op).__name__}\(.{{0,300}}\)", text)
    if not sample.held:
        assert eval(text, {**OPS, **vars(cuops)}) == sample.op


@every_op
def test_threads_share_an_op(name):
    batches = [samples.make(name, tokens).map(np.copy) for tokens in (3, 3, 3, 3, 4, 5, 6, 7)]
    op = batches[0].op
    with ThreadPoolExecutor(8) as threads:
        for placed, result in zip(batches, threads.map(lambda placed: placed(op), batches), strict=True):
            placed.check(result, np.asarray)


def test_import_construction_and_host_calls_need_no_gpu_library():
    code = (
        "import sys, samples; [samples.make(n)() for n in samples.NAMES]; print({'cupy', 'torch'} & set(sys.modules))"
    )
    assert run_python(code).strip() == "set()"


# Plans


@ops_with_plans
def test_plan_is_a_frozen_value_and_runs_nothing(backend, name):
    placed = samples.make(name).on(backend)
    plan = placed.plan()
    assert plan == placed.plan()
    assert re.search(rf"\b{plan.kernel}\(", plan.source)
    assert plan.kernel in repr(plan)
    for sizes in (plan.grid, plan.block):
        assert [type(size) for size in sizes] == [int] * 3
        assert 1 <= min(sizes) <= max(sizes) <= 65535
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.grid = (1, 1, 1)
    assert_unchanged(placed, backend.get)


@ops_with_plans
@slow_on_the_emulator
def test_plan_and_warm_up_have_the_signature_of_the_call_and_write_nothing(backend, name):
    placed = samples.make(name).on(backend)
    op = placed.op
    assert inspect.signature(op.plan).parameters == inspect.signature(op).parameters
    assert inspect.signature(op.warm_up).parameters == inspect.signature(op).parameters
    assert backend.run(placed, op.warm_up) is None
    assert_unchanged(placed, backend.get)
    with pytest.raises(TypeError, match=naming(first := next(iter(placed.arrays)))):
        placed.replace(**{first: "text"})(op.warm_up)
