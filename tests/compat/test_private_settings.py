"""The settings by which `cuops.compat` switches a public op to another library's convention."""

import copy
import dataclasses
import inspect
import pickle

import pytest

import cuops
from cuops._core import OPS

PRIVATE = [
    (cuops.Attention, {"causal": True}, {"_flash_version": 2}),
    (cuops.MaskedAttention, {}, {"_flash_version": 2}),
    (cuops.PagedAttention, {}, {"_flash_version": 3}),
    (cuops.AttnMaskQ, {}, {"_spare_entries": True}),
    (cuops.CacheAppend, {}, {"_unquantized": True}),
    (cuops.Fp8Einsum, {}, {"_like_deep_gemm": True}),
    (cuops.FusedRotary, {"head_size": 8}, {"_spare_entries": True}),
    (cuops.LatentAppend, {}, {"_kv_cache_dtype": "fp8"}),
    (cuops.MergePrefillDecode, {"head_num": 1, "head_dim": 8}, {"_spare_entries": True}),
    (cuops.MergeStates, {"lse_layout": "TH", "lse_base": "2"}, {"_any_lse_dtype": True}),
]


@pytest.mark.parametrize("kind", OPS.values(), ids=OPS)
def test_no_signature_or_repr_shows_one(kind):
    assert not [name for name in inspect.signature(kind).parameters if name.startswith("_")]
    assert not [field for field in dataclasses.fields(kind) if field.repr and field.name.startswith("_")]


@pytest.mark.parametrize(("kind", "public", "private"), PRIVATE, ids=[kind.__name__ for kind, *_ in PRIVATE])
def test_one_makes_another_op(kind, public, private):
    plain, op = kind(**public), kind._from_settings(public | private)
    assert op != plain and hash(op) != hash(plain)
    assert op._specialisations is not plain._specialisations
    assert op == kind._from_settings(public | private) == copy.copy(op) == pickle.loads(pickle.dumps(op))


def test_each_migration_leads_to_an_op_with_those_settings():
    pytest.importorskip("torch")
    from cuops._integrations.torch.migration import MIGRATIONS, RENAMED_SETTINGS

    fields = {name: {field.name for field in dataclasses.fields(kind)} for name, kind in OPS.items()}
    assert not set(MIGRATIONS) & set(OPS)
    assert all(set(migration.settings) <= fields[migration.op] for migration in MIGRATIONS.values())
    in_use = set().union(*fields.values())
    assert set(RENAMED_SETTINGS.values()) <= in_use and not set(RENAMED_SETTINGS) & in_use
