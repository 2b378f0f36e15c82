"""The GPU time of each op, beside its peers and the limit that memory sets."""

import pytest

pytest.importorskip("torch")

import attention_cases
import backward_cases
import cases
import compressor_cases
import flash_attn_cases
import indexer_cases
import latent_cases
import layer_cases
import sampler_cases
import top_k_cases
from timing import CLOCK, REPLAYS, capture, input_sets

INDEXER = indexer_cases, top_k_cases, compressor_cases
FAMILIES = attention_cases, backward_cases, flash_attn_cases, latent_cases, *INDEXER, cases, layer_cases, sampler_cases
CASES = [case for family in FAMILIES for case in family.CASES]
pytestmark = [pytest.mark.gpu, pytest.mark.benchmark(timer=CLOCK)]


@pytest.mark.parametrize(
    ("case", "name"),
    [pytest.param(case, name, id=f"{case.op}: {case.shape}: {name}") for case in CASES for name in case.contenders()],
)
def test_gpu_time(record, case, name):
    make, run = case.contenders()[name]
    replay = capture(run, input_sets(make, case.traffic))
    record(case.op, case.shape, name, case.traffic, case.flops).pedantic(replay, rounds=REPLAYS, warmup_rounds=1)
