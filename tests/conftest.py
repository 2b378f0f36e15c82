import contextlib
import functools
import gc
import os

import pytest
import samples
from backends import BACKENDS, GPU_BACKENDS, Emulator, gpu_problem
from hypothesis import HealthCheck, settings

import cuops
from cuops._core.specialise import forget_calls
from cuops._runtime.device import get_device

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of the GPU
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for xdist workers, whose pools would fight over the cores
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # Inductor's probe of the CPU takes up to a minute

# Seeded and few: under the emulator, most examples compile a kernel.
settings.register_profile(
    "quick", max_examples=10, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=300)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--variants", action="store_true", help="also run the slow variants of tests that always run")


def pytest_collection_modifyitems(items):
    """PyTorch's CPU tensors run the NumPy path, so only the tests of what an adapter does need them."""

    def is_repeat(item):
        on_torch_cpu = hasattr(item, "callspec") and item.callspec.params.get("backend") == "torch_cpu"
        return on_torch_cpu and item.path.parent.name not in ("rules", "integrations", "compat")

    items[:] = [item for item in items if not is_repeat(item)]


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through all of the frameworks and the tests again


def _is_variant(item):
    """The mark applies to the whole test, or to the backends that it names."""
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    return any(not mark.args or backend in mark.args for mark in item.iter_markers("variant"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and gpu_problem():
        pytest.skip(gpu_problem())
    if _is_variant(item) and not item.config.getoption("--variants"):
        pytest.skip("a slow variant, which --variants runs")


def _backend(request):
    backend = BACKENDS[request.param]()
    if problem := backend.problem():
        # A CI run without the emulator would pass without running one kernel.
        (pytest.fail if os.environ.get("CI") and "emulator" in request.param else pytest.skip)(problem)
    yield backend
    backend.check_guards()


def _params(names):
    return [pytest.param(name, marks=[pytest.mark.gpu] * (name in GPU_BACKENDS)) for name in names]


@pytest.fixture(params=_params(BACKENDS))
def backend(request):
    """Every place where an op can run."""
    yield from _backend(request)


@pytest.fixture(params=_params(GPU_BACKENDS))
def gpu_backend(request):
    yield from _backend(request)


@pytest.fixture(params=["emulator"])
def emulator_backend(request):
    yield from _backend(request)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def torch_device(device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return device


@pytest.fixture(autouse=True)
def _no_remembered_call():
    """Equal ops share their cached calls, which go stale when a test changes the GPU or a planner."""
    forget_calls()


@pytest.fixture(autouse=True)
def _no_unread_fault():
    with contextlib.suppress(IndexError):
        cuops.check_faults()
    yield
    cuops.synchronize()


@pytest.fixture
def plant(monkeypatch):
    """Replaces a piece of text in the modules that the emulator builds."""
    import emulator
    from emulator.build import build_text, text_of

    planted = {}

    def plant(old, new):
        planted[old] = False

        @functools.cache
        def build(module):
            planted[old] |= old in text_of(module)
            return build_text(text_of(module).replace(old, new))

        monkeypatch.setattr(emulator, "build", build)
        forget_calls()

    yield plant
    assert all(planted.values()), "the kernel has changed, so this test needs another place for its fault"


@pytest.fixture
def pretend(monkeypatch):
    """Plans a backend's calls for another GPU. With few multiprocessors, short inputs reach the plans of long ones."""

    def pretend(backend, arch=80, multiprocessors=3):
        if not backend.on_device:
            return
        if isinstance(backend, Emulator):
            from emulator import EMULATOR as device
        else:
            device = get_device(0)
            if device.gpu.shared_bytes < samples.gpu(arch).shared_bytes or device.gpu.arch < min(arch, 90):
                pytest.skip(f"this GPU cannot stand in for sm_{arch}")
        monkeypatch.setattr(device, "gpu", samples.gpu(arch, multiprocessors))
        forget_calls()

    return pretend


@pytest.fixture
def emulate_hopper(backend, pretend):
    """Makes the emulator stand for Hopper. By default it is sm_75, which has neither bfloat16 nor wgmma."""
    if isinstance(backend, Emulator):
        pretend(backend, 90)
