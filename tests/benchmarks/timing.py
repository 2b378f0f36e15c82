"""Times GPU work without the host: calls are captured in one CUDA graph, over inputs that do not fit the L2 cache.

In a model, another library's kernel follows most calls. So one follows each call here, and its own time is subtracted.
Without it, each call would overlap the next.
"""

import collections
import functools
import math
import statistics
import time

import torch

REPLAYS = 9
REST = 0.15
"""The most seconds of idling before a measurement, so that it does not inherit a clock that power draw has lowered."""
BUSY_CYCLES = 1_000_000
"""The GPU spins for so long before a replay, so that the host has queued all of it before the clock starts."""
MAX_SETS, MAX_BYTES = 64, 300e6
MAX_HELD = 40e9
"""Bytes. Under a window, the arrays are far larger than what a call reads."""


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
    sets = []
    while len(sets) < MAX_SETS and len(sets) * traffic < MAX_BYTES and torch.cuda.memory_allocated() < MAX_HELD:
        sets.append(make())
    return sets


def _captured(call, count):
    """A function that replays `count` calls, each with a kernel of PyTorch's after it, and returns the seconds."""
    graph, stream, element = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.zeros(1, device="cuda")
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call(0), element.add_(1)
        stream.synchronize()
        graph.capture_begin()
        try:
            for i in range(count):
                call(i), element.add_(1)
        finally:
            graph.capture_end()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def replay():
        torch.cuda._sleep(BUSY_CYCLES)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    replay.keeps_alive = call, element
    return replay


@functools.cache
def _seconds_without_calls(count):
    replay = _captured(lambda i: None, count)
    return statistics.median(replay() for _ in range(5 * REPLAYS))


_recent_seconds = collections.deque(maxlen=2)


def capture(call, sets, rest=REST):
    """A function that replays the calls and returns the seconds per call."""
    count, results = len(sets) * math.ceil((64 if len(sets) > 2 else 8) / len(sets)), [None] * len(sets)

    def call_on_set(i):
        results[i % len(sets)] = call(*sets[i % len(sets)])  # kept, so that new arrays rotate too

    replay, overhead = _captured(call_on_set, count), _seconds_without_calls(count)
    _recent_seconds.append(replay())
    time.sleep(min(rest, REPLAYS * max(_recent_seconds)))  # as long as this measurement takes, or the last one took

    def seconds_per_call():
        seconds = (replay() - overhead) / count
        CLOCK.now += seconds
        return seconds

    return seconds_per_call
