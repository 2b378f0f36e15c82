"""The GPU memory that an op needs grows no faster than its job."""

import pytest

torch = pytest.importorskip("torch")

from growth_cases import GROWTH, JOBS, peak_bytes  # noqa: E402

import cuops  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="this PyTorch has no CUDA")]


@pytest.mark.parametrize("job", JOBS)
def test_ten_times_the_job_needs_at_most_ten_times_the_memory(job):
    usual, large = (peak_bytes(JOBS[job](n)) for n in (1, GROWTH))
    cuops.synchronize()
    torch.cuda.empty_cache()  # for the other test processes
    assert large <= GROWTH * usual
