"""The launch of the compressor's kernel."""

from __future__ import annotations

import math
from typing import NamedTuple

from cuops._ops.indexer.compression import BAD_POSITION, Compression
from cuops._ops.layer.row_team import RowTeam
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Constants, Gpu, Plan, ceil_div, plan_launch

_MOST_THREADS = 512


class _Tiling(NamedTuple):
    """Upper limits for the constants of the same names in compressor.cu."""

    vec: int
    piece: int
    splits: int
    resident: int


_SHORT = _Tiling(vec=2, piece=8, splits=1, resident=768)
"""For a window of one piece. Each thread takes few columns, so that more threads have loads in flight."""
_LONG = _Tiling(vec=4, piece=4, splits=4, resident=512)
"""Long windows are few, so each gets more threads."""


def plan_compression(gpu: Gpu, call: Compression) -> Plan:
    batch, window = call.batch, call.groups * call.ratio
    most = _SHORT if window <= _SHORT.piece else _LONG
    vec, piece = math.gcd(most.vec, call.key_size, 2 * call.rope.pairs), min(most.piece, window)
    lanes = 32 * ceil_div(call.key_size, 32 * vec)
    splits = min(most.splits, ceil_div(window, piece), _MOST_THREADS // lanes)
    team = RowTeam(call.key_size, vec, lanes * splits, held=1)
    arrays = {"Kv": call.kv, "Gate": call.gates, "Bias": call.bias, "Weight": call.weight}
    constants: Constants = {
        **batch.constants(),
        **team.constants(call.out, call.weight),
        **call.rope.constants("float32"),
        **{name: array.dtype for name, array in arrays.items()},
        **{f"{name.upper()}_VEC": min(array.width, vec) for name, array in arrays.items()},
        "Out": call.out.dtype,
        "RATIO": call.ratio,
        "GROUPS": call.groups,
        "PIECE": piece,
        "SPLITS": splits,
        "RESIDENT": most.resident,
    }
    fields: Fields = {
        "batch": batch.fields(),
        "table": batch.table_fields(call.kv.shape[0]),
        "kv": call.kv,
        "gates": call.gates,
        "bias": call.bias,
        "weight": call.weight,
        "rope": {**call.rope.fields(), "bad_position": BAD_POSITION},
        "out": call.out.view((call.out.size,), (1,)),
        "eps": call.eps,
    }
    tokens = call.out.shape[0]
    spans = tokens // call.ratio + batch.entries if batch.query_offsets and tokens else tokens
    file, count = "indexer/compressor.cu", ceil_div(spans, team.block // team.threads)
    return plan_launch(gpu, file, "compress", constants, fields, thread_blocks=count, threads=team.block)
