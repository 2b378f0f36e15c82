"""The GPU time and the peak memory of ops at a usual size and at ten times the job."""

import pytest

pytest.importorskip("torch")

from growth_cases import GROWTH, JOBS, peak_bytes
from timing import CLOCK, capture, input_sets

pytestmark = [pytest.mark.gpu, pytest.mark.benchmark(timer=CLOCK)]


@pytest.mark.parametrize("n", [1, GROWTH])
@pytest.mark.parametrize("job", JOBS)
def test_growth(record, job, n):
    case, benchmark = JOBS[job](n), record("Growth", job, f"cuops, n = {n}")
    benchmark.extra_info["added_bytes"] = peak_bytes(case)
    benchmark.pedantic(capture(case.run, input_sets(case.make, case.traffic), rest=0.05), rounds=3)
