"""What torch.compile makes of a call depends neither on which modules are imported, nor on when they were."""

import sys

import pytest
import samples
from backends import TorchCpu, run_python
from compat_calls import calls

import cuops
from cuops._arrays import LIBRARIES
from cuops._core import is_traced
from cuops.compat.flash_attn.layers.rotary import apply_rotary_emb

torch = pytest.importorskip("torch")

TWO_TRACES = """
{imports}

op = cuops.RmsNorm(eps=0.0)
compiled = torch.compile(lambda x: op(x, None), fullgraph=True, backend="aot_eager")
assert compiled(torch.full((3, 8), 2.0, device="{device}")).tolist() == [[1] * 8] * 3
{between}
assert compiled(torch.full((5, 8), -2.0, device="{device}")).tolist() == [[-1] * 8] * 5
"""


@pytest.mark.parametrize(
    "imports", ["import cuops, torch", pytest.param("import torch._dynamo, cuops", marks=pytest.mark.variant)]
)
def test_cupy_is_imported_between_two_traces(imports):
    pytest.importorskip("cupy")
    run_python(TWO_TRACES.format(imports=imports, device="cpu", between="import cupy"))


@pytest.mark.gpu
def test_first_call_on_a_gpu_is_between_two_traces():
    """That call imports CuPy."""
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    run_python(TWO_TRACES.format(imports="import torch, cuops", device="cuda", between=""))


def test_dynamo_traces_the_stand_in_of_is_traced():
    """That takes `_torchdynamo_inline`, a private name of PyTorch's."""
    compiled = torch.compile(lambda x: x + is_traced(), fullgraph=True, backend="eager")
    assert compiled(torch.zeros(())).item() == 1 and not is_traced()


def every_op():
    placed = [samples.make(name).on(TorchCpu()) for name in samples.NAMES]
    parts = [(each.example, each.op, each.arguments) for each in placed]
    return lambda: [example.run(op, arguments) for example, op, arguments in parts]


def every_compat_function():
    placed = [call.map(TorchCpu().put) for call in calls().values()]
    return lambda: [call.function(*call.arguments) for call in placed]


def calls_that_break_the_graph():
    op, x = cuops.RmsNorm(), torch.ones(3, 8)
    return lambda: (x + 1, op(x.numpy(), None), op.plan(x, None), op.warm_up(x, None), cuops.synchronize())


def functions_that_look_for_a_library():
    x, angles, offsets = torch.ones(1, 3, 1, 8), torch.ones(3, 4), torch.tensor([0, 3])
    mask = cuops.AttnMaskQ()(offsets, offsets)
    return lambda: (cuops.mask_to_flex(mask, 3).kv_indices, apply_rotary_emb(x, angles, angles))


def attention_that_falls_back():
    from small_models import batch, build

    model, (tokens, _) = build("llama"), batch()
    cuops.patch(model)
    model.set_attn_implementation("cuops")
    return lambda: model(tokens, output_attentions=True)


@pytest.mark.parametrize(
    "make_function",
    [
        every_op,
        every_compat_function,
        calls_that_break_the_graph,
        functions_that_look_for_a_library,
        attention_that_falls_back,
    ],
)
def test_dynamo_never_meets_sys_modules(make_function, monkeypatch):
    from torch._dynamo.variables.builder import VariableBuilder

    wrap, met = VariableBuilder._wrap, {}

    def noting(builder, value):
        met[builder.source] = value
        return wrap(builder, value)

    function = make_function()
    monkeypatch.setattr(VariableBuilder, "_wrap", noting)
    monkeypatch.delitem(LIBRARIES, torch.Tensor, raising=False)  # as if no tensor had come yet
    torch.compiler.reset()
    torch.compile(function, backend="eager")()
    assert met
    assert [source for source, value in met.items() if value is sys.modules] == []
