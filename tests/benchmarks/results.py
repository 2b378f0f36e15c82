"""Measured times, side by side in Markdown."""

from collections import defaultdict

LIMITS = ("copy", "copy of QKV", "fill", "read")
"""Contenders that stand for the speed of memory. The others are peers."""
NEW = "cuops, new token count"
LAST = ("First call", "Growth", "Host time", "Interfaces", "mask_to_flex", "RopeSpec")
"""The tables that come after those of the kernels and the models."""


class Results:
    def __init__(self, measured):
        """`measured` holds pairs of a benchmark's labels and its median in seconds."""
        self.times = defaultdict(lambda: defaultdict(dict))
        """Microseconds, by op, shape and contender."""
        self.traffic, self.flops = {}, {}
        self.added_bytes = defaultdict(dict)
        """The peak memory besides a call's arguments, by op and shape, then by contender."""
        for labels, seconds in measured:
            self.times[labels["op"]][labels["shape"]][labels["name"]] = seconds * 1e6
            self.traffic[labels["op"], labels["shape"]] = labels["traffic"]
            self.flops[labels["op"], labels["shape"]] = labels.get("flops")
            if "added_bytes" in labels:
                self.added_bytes[labels["op"], labels["shape"]][labels["name"]] = labels["added_bytes"]


def best_peer(times):
    return min(
        (name for name in times if not name.startswith("cuops") and name not in LIMITS), key=times.get, default=None
    )


def limit(times):
    return next((name for name in times if name in LIMITS), None)


def speeds(results, op, choose):
    """The names that `choose` picks among an op's contenders, and cuops' speed relative to them on each shape."""
    picks = [
        (name, times) for times in results.times.get(op, {}).values() if "cuops" in times and (name := choose(times))
    ]
    return sorted({name.partition(",")[0] for name, _ in picks}), [
        times[name] / times["cuops"] for name, times in picks
    ]


def _duration(microseconds):
    if microseconds >= 10_000:
        return f"{microseconds / 1000:.0f} ms"
    return f"{microseconds:.0f}" if microseconds >= 1000 else f"{microseconds:#.3g}".rstrip(".")


def _speed(times, other):
    return other and "cuops" in times and f"{times[other] / times['cuops']:.2f}x"


def markdown_table(results, op):
    rows = []
    for shape, times in results.times[op].items():
        traffic = results.traffic[op, shape]
        row = {"Shape": shape, **{name: _duration(time) for name, time in times.items()}}
        flops = results.flops[op, shape]
        row["GB/s"] = traffic and not flops and "cuops" in times and f"{traffic / times['cuops'] / 1000:.0f}"
        row["TFLOP/s"] = flops and "cuops" in times and f"{flops / times['cuops'] / 1e6:.0f}"
        row["Speed, to best peer"], row["to limit"] = _speed(times, best_peer(times)), _speed(times, limit(times))
        row["New count, to repeat"] = NEW in times and "cuops" in times and f"{times[NEW] / times['cuops']:.2f}"
        row |= {f"MiB: {name}": f"{size / 2**20:.1f}" for name, size in results.added_bytes[op, shape].items()}
        rows.append(row)
    used = dict.fromkeys(column for row in rows for column, cell in row.items() if cell)
    timed = {"Shape", *(name for times in results.times[op].values() for name in times)}
    columns = sorted(used, key=lambda column: column not in timed)
    lines = [columns, ["---", *["--:"] * (len(columns) - 1)], *([row.get(c) or "" for c in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown_tables(results):
    ops = sorted(results.times, key=lambda op: op.startswith(LAST))
    return "\n\n".join(f"### {op}\n\n{markdown_table(results, op)}" for op in ops)
