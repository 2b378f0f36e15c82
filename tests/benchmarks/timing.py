"""Times GPU work without the host: calls are captured in one CUDA graph, over inputs that do not fit the L2 cache."""

import math
import time

import torch

REPLAYS = 9
REST = 0.15
"""Seconds of idling before each measurement, so that none inherits the clock that another's power draw has lowered."""
MAX_SETS, MAX_BYTES = 64, 300e6


class GpuClock:
    """A timer for pytest-benchmark. A replay moves it on by the GPU time of one call."""

    __name__ = "gpu_clock"
    now = 0.0

    def __call__(self):
        return self.now


CLOCK = GpuClock()


def input_sets(make, traffic):
    torch.cuda.empty_cache()  # the memory of earlier graphs, which cannot be reclaimed during a capture
    torch.manual_seed(0)
    return [make() for _ in range(min(MAX_SETS, math.ceil(MAX_BYTES / traffic)))]


def capture(call, sets, rest=REST):
    """A function that replays the calls and returns the seconds per call."""
    calls = len(sets) * math.ceil((64 if len(sets) > 2 else 8) / len(sets))
    graph, results = torch.cuda.CUDAGraph(), [None] * len(sets)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call(*sets[0])
        stream.synchronize()
        graph.capture_begin()
        try:
            for i in range(calls):
                results[i % len(sets)] = call(*sets[i % len(sets)])  # kept, so that new arrays rotate too
        finally:
            graph.capture_end()
    time.sleep(rest)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def replay():
        graph.replay()  # keeps the GPU busy while the host queues the replay that is timed
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        seconds = start.elapsed_time(end) / 1000 / calls
        CLOCK.now += seconds
        return seconds

    replay.keeps_alive = sets, results
    return replay
