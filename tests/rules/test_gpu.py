"""What only a real GPU shows: large arrays, streams, graphs, threads and overlapping launches."""

import dataclasses
import gc
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import samples
from backends import CuPy, Torch, run_python

import cuops
from cuops._arrays import library_of
from cuops._runtime import device as runtime
from cuops._runtime import driver

pytestmark = pytest.mark.gpu
every_op = pytest.mark.parametrize("name", samples.NAMES)
IN_PLACE = [n for n in samples.names_with("written") if not n.startswith(("output_proj", "fp8_ein", "paged", "sparse"))]
# The only array of mask_to_dense would take the call to the host if it were a list.
ops_with_lists = pytest.mark.parametrize("name", [n for n in samples.names_with("indices") if n != "mask_to_dense"])


def usable(backend):
    if problem := backend.problem():
        pytest.skip(problem)
    return backend


@every_op
def test_few_and_many_tokens(gpu_backend, name):
    for tokens in (1, 63, 257, 9001):
        placed = samples.make(name, tokens).on(gpu_backend)
        placed.check(gpu_backend.run(placed), gpu_backend.get)


@every_op
@pytest.mark.parametrize("arch", [75, 80, 89])
def test_code_for_older_gpus(monkeypatch, name, arch):
    backend, device = CuPy(), runtime.get_device(0)
    if device.gpu.arch <= arch:
        pytest.skip(f"this GPU is no newer than sm_{arch}")
    monkeypatch.setattr(device, "gpu", samples.gpu(arch))
    for tokens in (15, 180):
        placed = samples.make(name, tokens).on(backend)
        if placed.has_plan:
            assert f"#define ARCH {arch}" in placed.plan().source
        placed.check(backend.run(placed), backend.get)


# Large arrays. Each test loops over the ops, so that parallel runs hold few such arrays at a time.


def spread_out(backend, buffer, sample):
    """The sample with the last token or page of each narrow array 2^31 elements after the first."""
    axes = {**sample.token_axes, "key_cache": 0, "value_cache": 0}
    placed = sample.on(backend)
    for number, (name, array) in enumerate(sample.arrays.items()):
        if axes.get(name) == 0 and array.itemsize <= 2:
            step, offset = 2**31 // (len(array) - 1), number * 2**16
            for index, row in enumerate(array):
                backend.write(buffer, offset + index * step * array.itemsize, row.view(np.uint8).ravel())
            strides = [step, *(stride // array.itemsize for stride in array.strides[1:])]
            placed.arrays[name] = backend.view(buffer, array.dtype, array.shape, strides, offset)
    return placed


def check_spread_out(backend):
    buffer = backend.buffer(2**32 + 2**20)
    for name in samples.NAMES:
        placed = spread_out(backend, buffer, samples.make(name))
        placed.check(backend.run(placed), lambda array: np.stack([backend.get(row) for row in array]))


def test_offsets_past_2_to_the_31(gpu_backend):
    check_spread_out(gpu_backend)
    gc.collect()
    gpu_backend.release()


def check_repeated(backend, name, elements):
    """Repeats a short batch until its first array has more than so many elements, and so repeats its results."""
    import torch

    def as_integers(tensor):
        return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])

    period = 67
    short = samples.make(name, period).on(backend)
    repeats = elements // next(iter(short.arrays.values())).numel() + 2
    tiled = {argument: short.arrays[argument] for argument in short.token_axes}
    long = short.replace(
        **{argument: as_integers(a).repeat(repeats, *[1] * (a.ndim - 1)).view(a.dtype) for argument, a in tiled.items()}
    )
    result = backend.run(short)
    short.check(result, backend.get)
    for actual, expected in zip(long.outputs(backend.run(long)), short.outputs(result), strict=True):
        assert len(actual) == repeats * period
        for part in as_integers(actual).unflatten(0, (repeats, period)).split(4096):
            assert (part == as_integers(expected)).all(), name


def test_dense_arrays_past_2_to_the_31():
    backend = usable(Torch())
    for name in ("rotary", "block_quant", "inverse_rope_quant", "fp8_einsum"):
        check_repeated(backend, name, 2**31)
        gc.collect()
        backend.release()


def test_dense_mask_past_2_to_the_31():
    backend, tokens = CuPy(), 47_000
    offsets = backend.put(np.int32([0, tokens]))
    dense = backend.run(cuops.mask_to_dense, cuops.AttnMaskQ()(offsets, offsets), tokens)
    for query in (0, 2**31 // tokens, tokens - 2, tokens - 1):
        np.testing.assert_array_equal(dense[query].get(), np.arange(tokens) <= query)
    del dense
    backend.release()


# Streams and graphs


def blank_and_refill(backend, sample):
    """The sample on arrays of zeros, warmed up, and a function that queues copies of its values into them."""
    values = sample.on(backend)
    blank = sample.map(lambda array: backend.put(np.zeros_like(array)))
    if "k_scale" in blank.arrays:  # which may not be zero
        blank.arrays["k_scale"] = backend.put(sample.arrays["k_scale"] * 4)
    backend.run(blank)

    def refill():
        for name, array in blank.arrays.items():
            backend.copy(array, values.arrays[name])

    return blank, refill


@every_op
def test_runs_on_the_current_stream(gpu_backend, name):
    with gpu_backend.side_stream():
        placed, refill = blank_and_refill(gpu_backend, samples.make(name))
        gpu_backend.stall()  # a kernel on any other stream would overtake the copies, and see zeros
        refill()
        placed.check(placed(), gpu_backend.get)


@ops_with_lists
def test_lists_are_uploaded_on_the_current_stream(gpu_backend, name):
    sample = samples.make(name)
    with gpu_backend.side_stream():
        placed, refill = blank_and_refill(gpu_backend, sample)
        placed = placed.replace(**{sample.indices[-1]: sample.arrays[sample.indices[-1]].tolist()})
        gpu_backend.stall()
        refill()
        placed.check(placed(), gpu_backend.get)


@every_op
@pytest.mark.parametrize("tokens", [5, 300])
def test_graph_replay(gpu_backend, name, tokens):
    with gpu_backend.side_stream():
        placed, refill = blank_and_refill(gpu_backend, samples.make(name, tokens))
        result, replay = gpu_backend.capture(placed)
        # These would take over any scratch memory that the capture gave back to the pool.
        sevens = [np.full(512 << (i % 9), 7, np.uint8) for i in range(36)]
        bystanders = [gpu_backend.buffer(data.size) for data in sevens]
        for buffer, data in zip(bystanders, sevens, strict=True):
            gpu_backend.write(buffer, 0, data)

        for _ in range(2):
            refill()
            replay()
            placed.check(result, gpu_backend.get)
        assert all((gpu_backend.get(buffer) == 7).all() for buffer in bystanders)


def test_graph_replay_rotates_new_values(gpu_backend):
    rotary = cuops.FusedRotary(4)
    with gpu_backend.side_stream():
        query, x = gpu_backend.put(np.zeros((1, 4), np.float32)), gpu_backend.put(np.float32([[1, 2, 3, 4]]))
        arguments = (query, None, gpu_backend.put([1]), gpu_backend.put(samples.rope_table(2, 4)))
        gpu_backend.run(rotary, *arguments)
        _, replay = gpu_backend.capture(lambda: rotary(*arguments))
        gpu_backend.copy(query, x)
        replay()
        np.testing.assert_allclose(gpu_backend.get(query), [[-1.984111, 1.959901, 2.462378, 4.019800]], atol=1e-5)


def test_graph_replay_reports_bad_indices(gpu_backend):
    with gpu_backend.side_stream():
        placed, refill = blank_and_refill(gpu_backend, samples.make("rotary").spoiled())
        _, replay = gpu_backend.capture(placed)
        refill()
        for _ in range(2):
            with pytest.raises(IndexError, match="position_ids"):
                gpu_backend.run(replay)


@ops_with_lists
def test_list_raises_during_capture_and_leaves_it_usable(gpu_backend, name):
    sample = samples.make(name)
    argument = sample.indices[-1]
    with gpu_backend.side_stream():
        placed, refill = blank_and_refill(gpu_backend, sample)

        def calls():
            with pytest.raises(RuntimeError, match=f"{re.escape(argument)} is a list.*graph"):
                placed.replace(**{argument: sample.arrays[argument].tolist()})()
            return placed()

        result, replay = gpu_backend.capture(calls)
        refill()
        replay()
        placed.check(result, gpu_backend.get)


def test_wait_raises_during_capture_and_leaves_it_usable(gpu_backend):
    with gpu_backend.side_stream():
        placed, refill = blank_and_refill(gpu_backend, samples.make("mask"))

        def calls():
            with pytest.raises(RuntimeError, match=r"kv_token_num.*waits.*graph"):
                placed.op(*placed.arrays.values())
            return placed()

        result, replay = gpu_backend.capture(calls)
        refill()
        replay()
        placed.check(result, gpu_backend.get)


def test_default_key_count_waits_for_the_current_stream(gpu_backend):
    with gpu_backend.side_stream():
        placed, refill = blank_and_refill(gpu_backend, samples.make("mask"))
        gpu_backend.stall()
        refill()
        placed.check(placed.op(*placed.arrays.values()), gpu_backend.get)


# Threads


@every_op
def test_fresh_thread(gpu_backend, name):
    """Such a thread has no CUDA context, both when it has to load the kernel and when that is done."""
    first, second = (samples.make(name).on(gpu_backend) for _ in range(2))
    gpu_backend.synchronize()
    op = first.op
    for placed in (first, second):
        with ThreadPoolExecutor(1) as thread:
            result = thread.submit(placed, op).result()
        cuops.synchronize()
        placed.check(result, gpu_backend.get)


@every_op
def test_eight_threads_share_an_op(gpu_backend, name):
    batches = [samples.make(name, tokens).on(gpu_backend) for tokens in (3, 3, 3, 3, 17, 64, 200, 1000)]
    gpu_backend.synchronize()
    op = batches[0].op

    def work(placed):
        with gpu_backend.side_stream():
            results = [placed(op) for _ in range(3)]
            placed.check(results[-1], gpu_backend.get, calls=3)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, batches))


# Contexts


def test_new_thread_can_use_cupy_after_loading_a_kernel():
    code = """
import threading, cupy, cuops
offsets, results = cupy.asarray([0, 2]), []
def work():
    mask = cuops.AttnMaskQ()(offsets, offsets, None, 2)
    results.append(cupy.add(mask, 1).tolist())
thread = threading.Thread(target=work)
thread.start()
thread.join()
print(results)
"""
    assert "[[[[[3, 3, 1, 1], [3, 3, 1, 2]]]]]" in run_python(code)


@pytest.mark.parametrize(
    "enter",
    [
        "context = torch.cuda.GreenContext.create(num_sms=16, device_id=0); context.set_context()",
        # cuda-bindings 12 and 13 differ in this function's arguments.
        "assert driver.library().cuCtxCreate_v2(ctypes.byref(ctypes.c_void_p()), 0, 0) == 0",
    ],
    ids=["green", "plain"],
)
def test_call_is_in_order_with_the_work_of_another_context(enter):
    usable(Torch())
    code = f"""
import ctypes, torch, cuops
from cuops._runtime import driver
rotary, query, table = cuops.FusedRotary(2), torch.zeros(1, 2, device="cuda"), torch.eye(2, device="cuda")
values, positions = torch.tensor([[1.0, 2.0]], device="cuda"), torch.ones(1, dtype=torch.int64, device="cuda")
rotary(query, None, positions, table)
cuops.synchronize()
{enter}
for _ in range(2):
    torch.cuda._sleep(40_000_000)
    query.copy_(values)
    rotary(query, None, positions, table)
    print(query.tolist())
"""
    assert run_python(code).count("[[-2.0, 1.0]]") == 2


def test_short_list_does_not_wait_for_the_stream(gpu_backend):
    query, table = gpu_backend.put(np.ones((8192, 2), np.float32)), gpu_backend.put(np.eye(2))
    with gpu_backend.side_stream():
        gpu_backend.run(cuops.FusedRotary(2), query, None, [0] * 8192, table)
        for _ in range(25):
            gpu_backend.stall()
        cuops.FusedRotary(2)(query, None, [0] * 8192, table)
        cuda = driver.bindings()
        assert cuda.cuStreamQuery(library_of(query).stream(0))[0] == cuda.CUresult.CUDA_ERROR_NOT_READY
        gpu_backend.synchronize()


# Memory


def test_a_hundred_captures_do_not_hold_a_hundred_workspaces():
    import cupy

    backend = CuPy()
    with backend.side_stream():
        placed = samples.make("output_projection_out", 8192).on(backend)  # with a workspace of 4 MiB
        backend.run(placed)
        before = backend.memory()[0]
        replays = [backend.capture(placed)[1] for _ in range(100)]
        for replay in replays:
            replay()
        placed.check(placed.arrays["out"], backend.get)
    reserved_now = driver.bindings().CUgraphMem_attribute.CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT
    graph_bytes = int(driver.call("cuDeviceGetGraphMemAttribute", cupy.cuda.Device().id, reserved_now))
    assert backend.memory()[0] - before + graph_bytes <= 128 * 2**20


def test_plan_with_less_shared_memory_leaves_a_kernel_what_another_needs():
    device = runtime.get_device(0)
    (plan,) = samples.make("rotary").plans(device.gpu)
    most_shared = driver.bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    for kibibytes, expected in ((56, 56), (52, 56), (0, 56), (60, 60)):
        device.load(dataclasses.replace(plan, _shared_bytes=kibibytes * 1024))
        with device.context.entered():
            assert driver.call("cuFuncGetAttribute", most_shared, device._function(plan)) == expected * 1024


@pytest.mark.parametrize("name", IN_PLACE)
def test_in_place_ops_allocate_nothing(gpu_backend, name):
    placed = samples.make(name, 300).on(gpu_backend)
    assert gpu_backend.allocations(placed) == 0
    assert gpu_backend.allocations(placed) == 0


@pytest.mark.parametrize("name", ["rotary_new", "mask", "block_quant", "inverse_rope_quant", "merge_states"])
def test_other_ops_allocate_only_their_results(gpu_backend, name):
    placed = samples.make(name, 300).on(gpu_backend)
    results = len(placed.new_arrays(placed()))
    assert gpu_backend.allocations(placed) == results > 0


def test_second_gpu():
    import cupy

    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    backend, sample = CuPy(), samples.make("rotary_new")
    here = sample.on(backend)
    with cupy.cuda.Device(1):
        there = sample.on(backend)
    backend.run(here)
    result = backend.run(there, here.op)  # while GPU 0 is current
    assert [array.device.id for array in result] == [1, 1]
    with cupy.cuda.Device(1):
        there.check(result, backend.get)
    with pytest.raises(ValueError, match="key is on GPU 1, but needs to be on GPU 0"):
        here.replace(key=there.arrays["key"])()


@pytest.mark.gpu
def test_kernels_outlive_cupys_own_cache():
    import cupy

    op, offsets = cuops.AttnMaskQ(columns=2), cupy.asarray([0, 2])
    op(offsets, offsets)
    cupy.clear_memo()
    assert op(offsets, offsets).get()[0, 0].tolist() == [[2, 0], [2, 1]]
