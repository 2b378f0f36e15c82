"""What each release pickled still loads, whole. The releases wrote the files beside this one: never write them anew."""

import dataclasses
import inspect
import pickle
import typing
from pathlib import Path

import numpy as np
import pytest
from backends import run_python

import cuops

COUNTS = {"0.1.0": {"ops": 21, "specs": 5}, "0.2.0": {"ops": 62, "specs": 8}}


@pytest.fixture(scope="module", params=COUNTS)
def release(request):
    return request.param


class WithoutFlatFunctions(pickle.Unpickler):
    """The file of 0.1.0 also refers to two functions that `cuops.compat` no longer holds itself."""

    def find_class(self, module, name):
        return None if module == "cuops.compat" else super().find_class(module, name)


@pytest.fixture(scope="module")
def stored(release):
    with Path(__file__).with_name(f"release-{release}.pickle").open("rb") as file:
        everything = WithoutFlatFunctions(file).load()
    everything["ops"] = {source: op for source, op in everything["ops"].items() if op is not None}
    return everything


def test_ops_equal_their_constructor_calls(release, stored):
    assert len(stored["ops"]) == COUNTS[release]["ops"]
    for source, op in stored["ops"].items():
        new = eval(source, vars(cuops).copy())
        assert (op, repr(op), hash(op)) == (new, repr(new), hash(new))
    assert stored["ops"]["AttnMaskQ()"]([0, 1], [0, 1]).tolist() == [[[[1, 1, 0, 0]]]]


def test_rope_specs_keep_their_ops_and_tables(release, stored):
    assert len(stored["specs"]) == COUNTS[release]["specs"]
    for spec, text, op_text, tables in stored["specs"]:
        assert (repr(spec), repr(spec.op())) == (text, op_text)
        for seq_len, table in tables.items():
            np.testing.assert_allclose(spec.table(3, seq_len=seq_len), table, rtol=1e-6)


def test_projection_keeps_its_weights(stored):
    project, text, arguments, result = stored["projection"]
    assert repr(project) == text
    assert project(*arguments).astype(np.float32).tolist() == result


def test_new_pickles_name_no_private_module_of_an_op(stored):
    for op in [*stored["ops"].values(), stored["projection"][0]]:
        assert inspect.isclass(op) or b"cuops._" not in pickle.dumps(op)


def test_old_names_are_found_before_cuops_is_imported():
    code = r"import pickle; print(pickle.loads(b'ccuops._ops.einsum\nFp8Einsum\n.')())"
    assert run_python(code).startswith("Fp8Einsum(")


@pytest.mark.parametrize("name", [name for name in cuops.__all__ if inspect.isclass(getattr(cuops, name))])
def test_classes_can_still_be_inspected(name):
    kind = getattr(cuops, name)
    assert f"class {name}" in inspect.getsource(kind)
    assert all(not isinstance(hint, str) for hint in typing.get_type_hints(kind).values())
    if hasattr(kind, "plan"):
        assert typing.get_type_hints(kind.plan).keys() == typing.get_type_hints(kind.__call__).keys()


@dataclasses.dataclass(frozen=True)
class RotaryWithTable(cuops.FusedRotary):
    table: np.ndarray = None


def test_subclass_with_an_array_for_a_field():
    op = pickle.loads(pickle.dumps(RotaryWithTable(2, table=np.eye(2))))
    assert op(np.array([[1.0, 2]]), None, [1], op.table)[0].tolist() == [[-2, 1]]
