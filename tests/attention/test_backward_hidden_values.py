"""A NaN or an infinity reaches only the gradients of the rows that see it, directly or through a query's result."""

import numpy as np
import pytest
from test_backward import ALL, DROPOUT, ON_KERNELS, documents, like, split_groups

on_each_path = pytest.mark.parametrize("backend", ["numpy", *ON_KERNELS], indirect=True)
each_input = pytest.mark.parametrize("name", ["query", "key", "value", "d_out"])


def reached_rows(case, name, token):
    """Whether each row of dQ, dK and dV depends on a token of the first entry, as `[entry, token, head]`."""
    d_query, d_key = (np.zeros(case.inputs[own].shape[:3], bool) for own in ("query", "key"))
    for entry, queries, keys in case.sequences:
        visible = case.visible(entry, queries, keys)
        side = keys if name in ("key", "value") else queries
        is_bad = (np.arange(side.start, side.stop) == token) & (entry == 0)
        reached = (visible & (is_bad if side is keys else is_bad[:, None])).any(axis=2)
        d_query[entry, queries] = reached.T
        seen = (visible & reached[..., None]).any(axis=1)
        d_key[entry, keys] = seen.reshape(case.heads[1], len(seen) // case.heads[1], -1).any(axis=1).T
    return d_query, d_key, d_key & (name != "value")


def check(backend, case, name, token, bad):
    """The rows that depend on the bad element are not finite, and the others are as with a zero in its place."""
    case.inputs[name][0, token, :, 3] = 0
    reached = reached_rows(case, name, token)
    array = case.inputs[name].copy()
    array[0, token, :, 3] = bad
    changes = {name: array}
    if name != "d_out":  # as the forward pass leaves them
        changes["out"] = np.where(reached[0][..., None], np.nan, case.exact[0]).astype(case.dtype)
        changes["lse"] = np.where(reached[0] & (name != "value"), np.nan, case.exact[1]).astype(np.float32)
    gradients = case.run(backend, **{own: backend.put(case.in_form(own, array)) for own, array in changes.items()})

    for own, gradient, rows, exact in zip(("query", "key", "value"), gradients, reached, case.exact[2:], strict=False):
        rows = case.in_form(own, rows)
        assert not rows.all()
        assert (np.isfinite(gradient.astype(np.float32)).all(axis=-1) == ~rows).all(), f"d_{own}"
        gradient[rows] = case.in_form(own, exact)[rows]
    case.assert_close(gradients)


@on_each_path
@each_input
@pytest.mark.parametrize("arch", [pytest.param(80, marks=pytest.mark.variant), 90])
def test_one_document_does_not_spoil_another(backend, pretend, arch, name):
    _, case = like("Hopper, documents", [(140, 140)], flashmask=documents(140, 9, 30))
    pretend(backend, arch)
    check(backend, case, name, 20, np.nan)


@on_each_path
@each_input
@pytest.mark.parametrize(("variant", "way"), [("packed", "in turn"), ("Hopper, packed", "apart")])
def test_causal_window(backend, pretend, monkeypatch, variant, way, name):
    arch, case = like(variant, [(3, 3), (40, 50), (5, 5)], sinks=False, settings={"window": 9})
    pretend(backend, arch)
    split_groups(monkeypatch, way)
    check(backend, case, name, 25, np.inf)


@on_each_path
@each_input
@pytest.mark.parametrize("variant", ["packed", "Hopper, packed"])
def test_neighbours_in_a_packed_batch_without_a_mask(backend, pretend, monkeypatch, variant, name):
    arch, case = like(variant, [(3, 3), (9, 9), (5, 5)], sinks=False, settings={"causal": False})
    pretend(backend, arch)
    split_groups(monkeypatch, "whole")
    check(backend, case, name, 5, np.nan)


@on_each_path
@pytest.mark.parametrize("name", ["key", "d_out"])
@pytest.mark.parametrize(
    "variant", ["Hopper, ALiBi, dropout", pytest.param("ALiBi, dropout", marks=pytest.mark.variant)]
)
def test_repaired_row_keeps_its_bias_its_dropout_and_its_softcap(backend, pretend, variant, name):
    settings = ALL[variant][1].settings | DROPOUT | {"causal": True, "window": 12}
    arch, case = like(variant, [(2, 2), (40, 50)], sinks=False, settings=settings)
    pretend(backend, arch)
    check(backend, case, name, 25, np.nan)


@on_each_path
@each_input
@pytest.mark.variant
def test_heads_with_masks_of_their_own(backend, pretend, name):
    masks = np.concatenate([documents(40, 9, 30), documents(40, 15, 22)], axis=1)
    arch, case = like("masks for each head", [(40, 40)] * 2, flashmask=np.int32(masks))
    pretend(backend, arch)
    check(backend, case, name, 20, np.nan)


@on_each_path
def test_key_that_the_flashmask_hides_from_all(backend, pretend):
    mask = documents(40, 9)
    mask[..., 20, 0] = 0
    arch, case = like("Hopper, documents", [(40, 40)], flashmask=mask)
    pretend(backend, arch)
    check(backend, case, "key", 20, np.nan)


@on_each_path
def test_d_out_whose_copy_d_query_overwrites(backend, pretend):
    arch, case = like("Hopper, packed", [(40, 50)], padding=0, settings={"window": 9})
    pretend(backend, arch)
    put = backend.put

    def put_with_gaps(array):
        backend.write(buffer := backend.buffer(2 * array.nbytes), 0, array.repeat(2).view(np.uint8))
        return backend.view(buffer, array.dtype, array.shape, array.strides, 0)  # twice those in elements

    backend.put = lambda array: put_with_gaps(array) if np.isinf(array).any() and array.itemsize == 2 else put(array)
    check(backend, case, "d_out", 25, np.inf)


@pytest.mark.parametrize("variant", ["packed", "Hopper, packed"])
def test_nan_in_unused_rows_does_not_start_the_slow_repair(emulator_backend, pretend, plant, variant):
    arch, case = like(variant, [(5, 3), (9, 70)], settings={"window": 9})
    pretend(emulator_backend, arch)
    plant("repair_all_rows(p, list.count);", "__builtin_trap();")
    case.check(emulator_backend)
