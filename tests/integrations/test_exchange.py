"""Guests whose library has DLPack's exchange API, as Paddle has. PyTorch tensors in a wrapper stand in for Paddle's."""

import ctypes
import re
import weakref

import numpy as np
import pytest
import samples
from backends import CuPy, Torch, TorchCpu
from compat_calls import NAMES, calls

import cuops
from cuops._arrays import exchange
from cuops._core.call import Call
from cuops._runtime.device import DEVICES
from cuops._runtime.faults import FaultRecord
from cuops._runtime.plan import H100
from cuops.compat import fastdeploy, flashinfer

torch = pytest.importorskip("torch")

OWN_STREAM, CUPY_STREAM = 77, 55
RECORD = np.zeros(16, np.uint8)
FAULTS = FaultRecord(RECORD.ctypes.data, 16)


class Wrapped:
    __dlpack_c_exchange_api__ = torch.Tensor.__dlpack_c_exchange_api__

    def __init__(self, tensor):
        self.tensor, self.shape = tensor, tensor.shape
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def unwrapped(get):
    return lambda array: get(array.tensor if isinstance(array, Wrapped) else array)


# Without a GPU: what the driver would be told, and in what order.


class Disguised(Wrapped):
    """A tensor in host memory that claims to be on GPU 0, and is never read."""

    def __init__(self, tensor):
        self.shape, self.asked = tensor.shape, []
        self.__dlpack_device__ = lambda: (2, 0)
        self.__dlpack__ = lambda stream, **options: self.asked.append(stream) or tensor.__dlpack__(**options)


class Stranger(Disguised):
    __dlpack_c_exchange_api__ = None


class Recorder:
    gpu, faults, capturing = H100, FAULTS, False

    def __init__(self):
        self.events, self.parameters = [], b""

    def load(self, plan):
        def launch(columns, rows, stream, pdl, parameters):
            self.events.append(("launch", stream))
            self.parameters += parameters

        return launch

    def tensor_map_encoder(self, itemsize, rank):
        return lambda *arguments: bytes(128)

    def order(self, earlier, later):
        if self.events[-1:] != [("order", earlier, later)]:  # which a repeat adds nothing to
            self.events.append(("order", earlier, later))

    def hold(self, guests, stream):
        self.events.append(("hold", len(guests), stream))

    def wait_for(self, stream):
        self.events.append(("wait", stream))

    def upload(self, address, data, stream):
        ctypes.memmove(address, data, len(data))
        self.events.append(("upload", stream))

    def download(self, address, size, stream):
        self.events.append(("download", stream))
        return ctypes.string_at(address, size)

    def is_capturing(self, stream):
        assert stream == OWN_STREAM or not self.capturing, "the default stream cannot be asked during a capture"
        return self.capturing

    def compile(self, plans):
        pass

    def synchronize(self):
        pass

    def of(self, function, *arguments, **options):
        """The result and the events of a call that is not the op's first."""
        function(*arguments, **options)
        self.events.clear()
        return function(*arguments, **options), self.events

    def was_given(self, address):
        return address in np.frombuffer(self.parameters, np.uint64)


@pytest.fixture
def recorder(monkeypatch):
    cupy = pytest.importorskip("cupy")
    from cuops._arrays import cupy_arrays

    def allocate(size):
        owner = np.empty(size + 1, np.uint8)
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(owner.ctypes.data, size, owner, 0), 0)

    monkeypatch.setitem(DEVICES, 0, recorder := Recorder())
    monkeypatch.setattr(exchange, "device_code", lambda device: (1, 0))  # so PyTorch allocates in host memory
    monkeypatch.setattr(exchange.Exchange, "stream", lambda self, device: OWN_STREAM)
    monkeypatch.setattr(cupy_arrays.CUPY, "stream", lambda device: CUPY_STREAM)
    monkeypatch.setattr(cupy_arrays, "_current_device", lambda: 0)
    monkeypatch.setattr(cupy.cuda, "alloc", allocate)
    recorder.cupy_array = lambda *shape: cupy.ndarray(shape, np.float32, allocate(4 * np.prod(shape)))
    return recorder


def disguised(array):
    return Disguised(TorchCpu().put(array))


LAUNCH, ARRIVE, DEPART = ("launch", OWN_STREAM), ("order", CUPY_STREAM, OWN_STREAM), ("order", OWN_STREAM, CUPY_STREAM)


@pytest.mark.parametrize("name", [name for name in NAMES if not re.search("flash_attn|flashmask|layers", name)])
def test_compat_only_launches_on_the_guests_stream_whatever_the_token_count(recorder, monkeypatch, name):
    checked, check = [], Call.__init__
    monkeypatch.setattr(Call, "__init__", lambda *arguments: checked.append(None) or check(*arguments))
    for tokens in range(9, 17):
        placed = calls(tokens)[name].map(disguised)
        new, events = recorder.of(placed)
        assert events == [LAUNCH]
        assert all(type(array) is torch.Tensor for array in new)
        assert all(recorder.was_given(array.data_ptr()) for array in new if array.numel())
    assert len(checked) <= 4
    asked = []
    placed.map(lambda array: asked.extend(array.asked))
    assert set(asked) == {-1}


def test_lists_scratch_and_the_wait_for_an_offset_use_the_guests_stream(recorder):
    tokens = 1000  # so many stops need scratch memory
    offsets = disguised(np.int32([0, tokens]))
    mask, events = recorder.of(fastdeploy.get_attn_mask_q, [0, tokens], offsets, [0, tokens] * tokens, None)
    assert (type(mask), mask.shape) == (torch.Tensor, (1, 1, tokens, 2))
    upload = "upload", OWN_STREAM
    assert events == [upload, ("download", OWN_STREAM), upload, upload, LAUNCH, LAUNCH]


def test_cupy_result_is_ordered_with_cupys_stream(recorder):
    offsets = disguised(np.int32([0, 2]))
    mask, events = recorder.of(cuops.AttnMaskQ(), [0, 2], offsets, None, 2)
    assert recorder.was_given(mask.data.ptr)
    assert events == [("upload", OWN_STREAM), ARRIVE, LAUNCH, DEPART]
    assert type(fastdeploy.get_attn_mask_q([0, 2], offsets, None, 2, columns=4)) is torch.Tensor


def test_arrays_of_other_libraries_are_ordered_both_ways(recorder):
    rotary, positions = cuops.FusedRotary(2), disguised(np.int32([1]))
    query, table = disguised(np.ones((1, 2), np.float32)), disguised(np.eye(2))
    assert recorder.of(rotary, query, None, positions, table)[1] == [LAUNCH]
    assert recorder.of(rotary, query, None, positions, recorder.cupy_array(2, 2))[1] == [ARRIVE, LAUNCH, DEPART]
    on_cupys = [DEPART, ("launch", CUPY_STREAM), ARRIVE, ("hold", 2, CUPY_STREAM)]
    assert recorder.of(rotary, recorder.cupy_array(1, 2), None, positions, table)[1] == on_cupys

    stranger = Stranger(torch.eye(2))
    assert recorder.of(rotary, query, None, positions, stranger)[1] == [LAUNCH, ("wait", OWN_STREAM)]
    assert set(stranger.asked) == {OWN_STREAM}
    immutable, held = type("Array", (Stranger,), {"__module__": "jax"})(torch.eye(2)), [LAUNCH, ("hold", 1, OWN_STREAM)]
    assert recorder.of(rotary, query, None, positions, immutable)[1] == held
    recorder.capturing = True
    assert recorder.of(rotary, query, None, positions, stranger)[1] == held


def test_capture_touches_no_other_stream_and_takes_memory_from_the_guest(recorder, monkeypatch):
    import cupy

    placed = samples.make("merge_states").map(disguised)
    placed()
    recorder.capturing = True
    monkeypatch.delattr(cupy.cuda, "alloc")
    (value, lse), events = recorder.of(placed)
    assert events == [LAUNCH]
    assert (type(value), value.dtype.name, value.strides) == (cupy.ndarray, "bfloat16", (1024, 256, 2))
    assert recorder.was_given(value.data.ptr) and recorder.was_given(lse.data.ptr)


def test_table_is_uploaded_like_a_guest(recorder):
    spec = cuops.RopeSpec.from_config({"model_type": "llama", "head_dim": 8})
    table, events = recorder.of(spec.table, 3, like=disguised(np.int32([0])))
    assert (table.tolist(), events) == (spec.table(3).tolist(), [("upload", OWN_STREAM)])


def test_new_arrays_are_freed_and_a_failure_to_allocate_is_raised():
    library = exchange.exchange_of(Wrapped(torch.ones(1)))
    assert library.stream(cuops._arrays.HOST) == 0
    allocate = library.allocator("float8_e4m3fn", cuops._arrays.HOST)
    alive = weakref.ref(allocate((3, 2), (1, 4)).array)
    assert alive() is None
    with pytest.raises(MemoryError, match=r"cannot allocate float8_e4m3fn \[4611686018427387904\]: .*memory"):
        allocate((2**62,), (1,))


# On a GPU


@pytest.fixture
def gpu():
    if problem := (backend := Torch()).problem():
        pytest.skip(problem)
    with backend.side_stream():  # which CuPy's default stream does not wait for
        yield backend
    backend.check_guards()


def blank_and_refill(backend, call):
    """The call on wrapped zeros, warmed up, and a function that queues copies of its values into them."""
    values, blanks = [], []
    call.map(lambda array: values.append(backend.put(array)))
    placed = call.map(lambda array: blanks.append(backend.put(np.zeros_like(array))) or Wrapped(blanks[-1]))

    def refill():
        for blank, value in zip(blanks, values, strict=True):
            backend.copy(blank, value)

    refill()
    placed()
    for blank in blanks:
        blank.view(torch.uint8).zero_()
    return placed, refill


EXACT = [name for name in NAMES if name.startswith("fastdeploy") or "inv_rope" in name or name.endswith("sin_cache")]
"""Calls whose kernels give NumPy's bits."""


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXACT)
def test_compat_runs_on_the_guests_stream_and_in_its_graphs(gpu, name):
    call = calls()[name]
    placed, refill = blank_and_refill(gpu, call)
    gpu.stall()  # a kernel on any other stream would overtake the copies, and see zeros
    refill()
    call.check(placed, placed(), unwrapped(gpu.get))

    new, replay = gpu.capture(placed)
    refill()
    replay()
    call.check(placed, new, unwrapped(gpu.get))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mask_stops", "rotary_new", "output_projection"])
def test_cupy_results_are_ready_on_cupys_stream_and_can_be_captured(gpu, name):
    home, sample = CuPy(), samples.make(name)
    placed = sample.on(gpu).map(Wrapped)
    placed()
    with home.side_stream():
        warm = placed()  # and kept, so that the next result's memory does not hold the answer
        gpu.stall()
        placed.check(placed(), home.get)

    result, replay = gpu.capture(placed)
    replay()
    gpu.synchronize()
    placed.check(result, home.get)
    placed.check(warm, home.get)


@pytest.mark.gpu
def test_guest_waits_for_a_cupy_argument(gpu):
    home, table = CuPy(), np.eye(2, dtype=np.float32)
    with home.side_stream():
        blank, filled = home.put(0 * table), home.put(table)
        query, positions = (Wrapped(gpu.put(array)) for array in (np.float32([[1, 2]]), [1]))
        flashinfer.apply_rope_with_cos_sin_cache(positions, query, None, 2, blank)
        home.stall()
        home.copy(blank, filled)
        rotated, _ = flashinfer.apply_rope_with_cos_sin_cache(positions, query, None, 2, blank)
        assert rotated.tolist() == [[-2, 1]]
