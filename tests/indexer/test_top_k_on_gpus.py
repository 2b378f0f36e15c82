"""What only a real GPU shows of TopK: every team at real sizes, graphs, compute-sanitizer, and vLLM's choice."""

import numpy as np
import pytest
import samples
import top_k_oracle as oracle
from backends import BFLOAT16, CuPy
from sanitizer import VERDICTS, assert_is_clean, needs_sanitizer, tight_backend
from top_k_oracle import SPREADS, spread_rows

import cuops
from cuops._core.specialise import forget_calls
from cuops._runtime.device import get_device
from cuops.compat import vllm

pytestmark = pytest.mark.gpu
MULTIPROCESSORS = (132, 64, 16, 8, 1)
"""For which a row of each spread gets each team."""


@pytest.mark.parametrize("multiprocessors", MULTIPROCESSORS)
@pytest.mark.parametrize(("dtype", "k", "columns"), [(np.float32, 2048, 131075), (BFLOAT16, 8192, 10001)])
def test_every_team_on_every_spread(pretend, multiprocessors, dtype, k, columns):
    pretend(backend := CuPy(), min(get_device(0).gpu.arch, 90), multiprocessors)
    scores = spread_rows(columns, dtype)
    placed, expected = backend.put(scores), oracle.top_k(scores, k)
    for _ in range(10):
        np.testing.assert_array_equal(backend.get(cuops.TopK(k)(placed)), expected)


def test_rows_of_a_million():
    backend, scores = CuPy(), spread_rows(2**20 + 5, names=["normal", "equal", "ascending", "a tie among others"])
    np.testing.assert_array_equal(backend.get(cuops.TopK(2048)(backend.put(scores))), oracle.top_k(scores, 2048))


def test_graph_replay_with_other_lengths(gpu_backend):
    op, scores, real = cuops.TopK(512), spread_rows(30000, names=["normal"] * 4), np.int32([30000, 9000, 600, 3])
    with gpu_backend.side_stream():
        placed, lengths = gpu_backend.put(scores), gpu_backend.put(0 * real)
        gpu_backend.run(op.warm_up, placed, lengths)
        chosen, replay = gpu_backend.capture(lambda: op(placed, lengths))
        replay()
        assert (gpu_backend.get(chosen) == -1).all()
        gpu_backend.copy(lengths, gpu_backend.put(real))
        replay()
        np.testing.assert_array_equal(gpu_backend.get(chosen), oracle.top_k(scores, 512, real))


@pytest.mark.parametrize("name", ["top_k_per_row_prefill", "top_k_per_row_decode", "persistent_topk"])
def test_vllm_chooses_the_same(name):
    torch = pytest.importorskip("torch")
    pytest.importorskip("vllm._C_stable_libtorch")
    torch.manual_seed(0)
    rows, columns, k = 6, 30000, 2048
    logits = torch.stack([torch.randperm(columns, device="cuda") / 5000 - 3 for _ in range(rows)])  # without ties
    starts, ends = torch.tensor([[0, 5, 901, 7, 3, 0], [30000, 9001, 2000, 2056, 3, 1]], device="cuda").int()
    workspace = torch.zeros(2**20, dtype=torch.uint8, device="cuda")

    def chosen_by(module):
        out = torch.full((rows, k), -7, dtype=torch.int32, device="cuda")
        arguments = {
            "top_k_per_row_prefill": (starts, ends, out, rows, columns, 1, k),
            "top_k_per_row_decode": (2, ends[:3], out, rows, columns, 1, k),
            "persistent_topk": (ends.view(3, 2), out, workspace, k, columns),
        }
        getattr(module, name)(logits, *arguments[name])
        return out.sort().values

    assert torch.equal(chosen_by(vllm), chosen_by(torch.ops._C))


def exercise():
    """A cluster and a single block, on rows at every alignment, in arrays of their exact sizes."""
    backend, scores = tight_backend(), spread_rows(17001)
    lengths = np.resize(np.int32([17001, 9001, 17001, 300, 17001]), len(SPREADS))
    for multiprocessors in (132, 1):
        get_device(0).gpu = samples.gpu(min(get_device(0).gpu.arch, 90), multiprocessors)
        forget_calls()
        chosen = backend.run(cuops.TopK(512), backend.put(scores), backend.put(lengths))
        np.testing.assert_array_equal(backend.get(chosen), oracle.top_k(scores, 512, lengths))
    print("all ran")


@needs_sanitizer
@pytest.mark.parametrize("tool", VERDICTS)
def test_sanitizer_is_clean(tool):
    assert_is_clean(tool, "test_top_k_on_gpus", "exercise()")
