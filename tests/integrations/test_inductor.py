"""Written views that Inductor alone would misplace. The oracle is the eager call."""

import sys
from types import FunctionType

import pytest

import cuops

torch = pytest.importorskip("torch")
from torch._inductor.utils import run_and_get_code  # noqa: E402

every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
ROTARY, APPEND = cuops.FusedRotary(2), cuops.CacheAppend()


@pytest.fixture(autouse=True)
def _fresh_compiler():
    """A graph from the disk cache would not go through cuops' rule."""
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def inputs(tokens, device):
    """A buffer of distinct values, and the positions and the table of a quarter turn."""
    buffer = torch.arange(3.0 * tokens * 8, device=device).reshape(3, tokens, 8).clone()
    return buffer, torch.ones(tokens, dtype=torch.int64, device=device), torch.eye(2, device=device)


def assert_as_eager(function, device):
    """Returns the generated code, which has to serve two token counts."""
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for tokens in (5, 7):
        actual, expected = inputs(tokens, device), inputs(tokens, device)
        if tokens == 5:
            result, sources = run_and_get_code(compiled, *actual)
        else:
            result = compiled(*actual)
        torch.testing.assert_close((result, actual), (function(*expected), expected), rtol=0, atol=0)
    return "".join(sources)


def halves_of_a_cache(buffer, positions, table):
    cache, new = buffer.unflatten(-1, (2, 2, 2)), table[None]
    APPEND(new, new, cache[1], cache[2], positions[:1])


def slices_of_a_packed_buffer(buffer, positions, table):
    query, key = buffer[1].chunk(2, -1)
    ROTARY(query, key, positions, table)


def views_made_before_an_earlier_call(buffer, positions, table):
    first, second = buffer[1], buffer[2]
    ROTARY(first, None, positions, table)
    ROTARY(second, None, positions, table)


@every_device
@pytest.mark.parametrize("function", [halves_of_a_cache, slices_of_a_packed_buffer, views_made_before_an_earlier_call])
def test_symbolic_offsets_are_written_in_place(function, device):
    code = assert_as_eager(function, device)
    assert "= torch.ops.cuops.copy" not in code
    assert f"= empty_strided_{device}(" not in code


# Each gives a new tensor, in whose place Inductor would use a view that starts inside another.
DROPPED = {
    "clone": lambda x: x[1].clone(),
    "clone of a view of a clone": lambda x: x[1:].clone().unbind()[0].clone(),
    "copy": lambda x: torch.empty_like(x[0]).copy_(x[1]),
    "casts": lambda x: x[1].double().float(),
    "product with ones": lambda x: x[1] * torch.ones_like(x[1]),
    "scatter": lambda x: (x + 1)[1].index_put((torch.arange(1, device=x.device),), x[0, 0, 0]),
}
VARIANTS = ("clone of a view of a clone", "copy", "product with ones")


@every_device
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.variant] * (name in VARIANTS)) for name in DROPPED]
)
def test_result_of_an_operation_that_inductor_drops(name, device):
    make = DROPPED[name]

    def layer(buffer, positions, table):
        new = make(buffer)
        ROTARY(new.unflatten(-1, (-1, 2))[:, 2:], None, positions, table)
        return new + 1

    assert_as_eager(layer, device)


def view_of_a_dropped_clone_that_was_written_since(buffer, positions, table):
    new = buffer[1:].clone()
    query = new[1]
    new.mul_(2)
    ROTARY(query, None, positions, table)
    return new + 1


def offset_that_depends_on_data(buffer, positions, table):
    new = buffer[1:].clone()
    ROTARY(new[positions[0].item()], None, positions, table)
    return new + 1


def detached_slices(buffer, positions, table):
    query, key = (buffer[0] * 2).split(4, -1)
    ROTARY(query.detach(), None, positions, table)
    ROTARY(key.data, None, positions, table)
    return query * key


@every_device
@pytest.mark.parametrize(
    "function", [view_of_a_dropped_clone_that_was_written_since, offset_that_depends_on_data, detached_slices]
)
def test_offset_is_that_of_the_view_as_it_was_traced(function, device):
    assert_as_eager(function, device)


@every_device
@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.variant), True])
def test_input_that_starts_inside_its_buffer_and_whose_old_values_are_needed(dynamic, device):
    def layer(query, positions, table):
        before = query.clone()
        ROTARY(query, None, positions, table)
        return before + query

    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic)
    for index in (1, 2):
        (actual, *angles), (expected, *_) = inputs(5, device), inputs(5, device)
        results = compiled(actual[index], *angles), layer(expected[index], *angles)
        torch.testing.assert_close((results[0], actual), (results[1], expected), rtol=0, atol=0)


def test_inductor_is_left_as_it_was():
    from torch._inductor.lowering import fallbacks, lowerings

    before = dict(lowerings)
    assert_as_eager(slices_of_a_packed_buffer, "cpu")
    # It adds a fallback by itself for each operator that it has no rule for.
    changed = [operator for operator, rule in lowerings.items() if before.get(operator) is not rule]
    assert all(operator.namespace == "cuops" and operator in fallbacks for operator in changed)

    # An earlier test may have been the first to compile an op, so nothing there may be of cuops' making either.
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("torch._inductor")]
    members = [*lowerings.values(), *(member for module in modules for member in vars(module).values())]
    assert [each for each in members if type(each) is FunctionType and str(each.__module__).startswith("cuops")] == []
