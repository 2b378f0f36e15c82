"""Prints the seconds of each op's first call, as JSON. Run in a new process with an empty kernel cache."""

import json
import time

import cupy

import cuops


def zeros(*shape, dtype="bfloat16"):
    return cupy.zeros(shape, dtype)


def operands(tokens):
    a = zeros(tokens, 2, 4096, dtype="uint8"), zeros(tokens, 2, 32, dtype="float32")
    return a, (zeros(2, 1024, 4096, dtype="uint8"), zeros(2, 8, 32, dtype="float32"))


query, key, value, other = zeros(8, 32, 128), zeros(8, 8, 128), zeros(8, 8, 128), zeros(8, 32, 128)
ids, table, lse = zeros(8, dtype="int32"), zeros(16, 128, dtype="float32"), zeros(8, 32, dtype="float32")
caches, norm = (zeros(1, 16, 8, 128), zeros(1, 16, 8, 128)), {"q_norm_weight": zeros(128), "k_norm_weight": zeros(128)}
rotary, o, decode, prefill = cuops.FusedRotary(128), zeros(8, 16, 512), operands(8), operands(16384)

calls = {
    "FusedRotary": lambda: rotary(query, key, ids, table),
    "AttnMaskQ": lambda: cuops.AttnMaskQ()(ids, ids, kv_token_num=8),
    "MergePrefillDecode": lambda: cuops.MergePrefillDecode(32, 128)(query, other, ids, ids, ids, ids),
    "BlockQuant": lambda: cuops.BlockQuant()(o),
    "InverseRopeQuant": lambda: cuops.InverseRopeQuant(2)(o, ids, table[:, :64]),
    "Fp8Einsum, decode": lambda: cuops.Fp8Einsum()(*decode),
    "Fp8Einsum, prefill": lambda: cuops.Fp8Einsum()(*prefill),
    "Fp8Einsum, portable": lambda: cuops.Fp8Einsum(portable=True)(*decode),
    "CacheAppend": lambda: cuops.CacheAppend()(key, value, *caches, ids),
    "RotaryAppend": lambda: cuops.RotaryAppend(rotary)(query, key, value, ids, table, *caches, ids, **norm),
    "MergeStates": lambda: cuops.MergeStates(lse_layout="TH", lse_base="2")(query, lse, other, lse),
}
seconds = {}
for name, call in calls.items():
    start = time.perf_counter()
    call()
    cuops.synchronize()
    seconds[name] = time.perf_counter() - start
print(json.dumps(seconds))
