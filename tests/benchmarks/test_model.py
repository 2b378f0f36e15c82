"""The prefill of a transformers model as it comes, patched by cuops and patched by Liger, by the wall clock."""

import contextlib
import functools
import sys
import time
from unittest import mock

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from cases import peer  # noqa: E402
from models import build, prompts  # noqa: E402
from timing import REST  # noqa: E402

import cuops  # noqa: E402

pytestmark = pytest.mark.gpu
PROMPT = 1024


@contextlib.contextmanager
def contender(name):
    model = build("Llama-3-8B", num_hidden_layers=8)
    # Liger changes transformers' own module, which this puts back.
    with mock.patch.dict(vars(sys.modules[type(model).__module__])), torch.no_grad():
        if name == "cuops":
            cuops.patch(model)
        elif name == "Liger":
            peer("liger_kernel.transformers").apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=False)
        yield model
        if name == "cuops":
            assert not any(cuops.report(model).fell_back.values()), cuops.report(model)


def prefill(model):
    model(prompts(8, PROMPT)[0], logits_to_keep=1)
    torch.cuda.synchronize()


@pytest.mark.parametrize("name", ["cuops", "transformers", "Liger"])
def test_prefill(record, name):
    with contender(name) as model:
        benchmark = record("A patched model, prefill", f"8 x {PROMPT}", name)
        benchmark.pedantic(lambda: prefill(model), setup=functools.partial(time.sleep, REST), rounds=5, warmup_rounds=1)


def test_peak_memory_is_at_most_stock():
    def peak(name):
        with contender(name) as model:
            prefill(model)
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            prefill(model)
            return torch.cuda.max_memory_allocated() - before

    assert peak("cuops") <= peak("transformers")
