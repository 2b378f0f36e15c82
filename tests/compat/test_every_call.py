"""What holds for every function of the modules, in each framework. The oracle is the same call on NumPy arrays."""

import re

import compat_calls
import numpy as np
import pytest
import samples
from backends import TorchCpu
from compat_calls import calls
from paddle_arrays import from_paddle, to_paddle

import cuops
from cuops._core.call import Call
from cuops._runtime import compiler, source

every_call = pytest.mark.parametrize("name", compat_calls.NAMES)
NEW_TO_TORCH = [
    name
    for name in compat_calls.NAMES
    if re.search("mask|in_place|states|norm| packed|plain|varlen_f|kvc|mla|scales|odd", name)
]
"""test_torch_compile.py has the ops of the other calls."""


def test_every_function_has_a_call():
    assert set(compat_calls.FUNCTIONS) <= set(compat_calls.NAMES)


@every_call
def test_paddle_tensors_give_paddle_tensors(name):
    paddle, call = pytest.importorskip("paddle"), calls()[name]
    placed = call.map(lambda array: to_paddle(paddle, array))
    new = placed()
    assert [(type(array), array.stop_gradient) for array in new] == [(paddle.Tensor, True)] * len(new)
    call.check(placed, new, from_paddle)


@pytest.mark.parametrize("name", compat_calls.ALLOCATING)
def test_jax_arrays_give_jax_arrays(name):
    jax, call = pytest.importorskip("jax"), calls()[name].map(lambda a: a.astype("i4") if a.dtype == "i8" else a)
    placed = call.map(lambda array: jax.device_put(array, jax.devices("cpu")[0]))
    new = placed()
    assert all(isinstance(array, jax.Array) for array in new)
    call.check(placed, new, np.asarray)


@pytest.mark.parametrize("name", ["fastdeploy.get_attn_mask_q", "fastdeploy.merge_prefill_decode_output"])
def test_paddle_to_static_runs_the_call_between_graphs(name):
    paddle = pytest.importorskip("paddle")
    function = calls()[name].function

    def layer(first, others):
        first = first.clone()
        result = function(first, *others)
        return first.clone(), result

    static = paddle.jit.to_static(layer, full_graph=False)
    for tokens in (5, 6, 5):
        call = calls(tokens)[name]
        placed = call.map(lambda array: to_paddle(paddle, array))
        first, result = static(placed.arguments[0], placed.arguments[1:])
        placed.arguments = (first, *placed.arguments[1:])
        call.check(placed, placed(lambda *_, result=result: result), from_paddle)


def test_paddle_full_graph_says_why_not():
    paddle = pytest.importorskip("paddle")

    def function(offsets):
        return cuops.compat.fastdeploy.get_attn_mask_q(offsets, offsets, kv_token_num=2)

    def op(offsets):
        return mask(offsets, offsets)

    mask = cuops.AttnMaskQ()
    for layer in (function, op):
        with pytest.raises(TypeError, match=r"(?s)cu_seqlens_q belongs to a static graph.*full_graph=False"):
            paddle.jit.to_static(layer, full_graph=True)(paddle.to_tensor([0, 2], place=paddle.CPUPlace()))


@pytest.mark.parametrize("name", NEW_TO_TORCH)
def test_one_torch_graph_serves_every_token_count(name):
    torch, backend = pytest.importorskip("torch"), TorchCpu()
    torch.compiler.reset()
    compiled = torch.compile(calls()[name].function, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (21, 24):
            call = calls(tokens)[name]
            placed = call.map(lambda array: backend.put(array).clone())
            call.check(placed, placed(compiled), backend.get)


def plans_of(call, arch, monkeypatch):
    jobs = []
    monkeypatch.setattr(Call, "run_on_host", lambda self, values: jobs.append(self.job) or self.job.new)
    call()
    return jobs[0].plans(samples.gpu(arch))


VARIANTS = [
    name for name in compat_calls.NAMES if re.search("merge_state|merge_attn|norm|flash$| packed|tail|scales", name)
]


@pytest.mark.parametrize("name", VARIANTS)
def test_kernel_variants_compile_without_spills(monkeypatch, name):
    """The ops' examples reach the same files, but with other constants."""
    (plan,) = plans_of(calls()[name], 90, monkeypatch)
    _, log = compiler.compile_cubin(source.assemble(plan._module), "sm_90", "--ptxas-options=-v")
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"} and "warning" not in log.lower(), log
