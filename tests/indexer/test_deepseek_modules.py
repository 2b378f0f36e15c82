"""From hidden states to keys and choices, against transformers' DeepSeek modules, which quantise nothing.

Each sequence goes through the caches as one prefill, in chunks, and token by token.
"""

import itertools

import numpy as np
import pytest
from backends import assert_same_bits

import cuops

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")

pytestmark = pytest.mark.parametrize(
    "backend",
    ["numpy", pytest.param("emulator", marks=pytest.mark.variant), pytest.param("cupy", marks=pytest.mark.gpu)],
    indirect=True,
)
PAGE_SIZE, CHOSEN = 4, 8
SIZES = {"hidden_size": 64, "q_lora_rank": 32, "index_n_heads": 8, "index_topk": CHOSEN, "num_hidden_layers": 1}
SIZES |= {"vocab_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
CSA, HCA = "compressed_sparse_attention", "heavily_compressed_attention"


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def observed(model, name, tokens):
    """A module of the model's attention, with random weights, and its two inputs and its result for one sequence."""
    attention, seen = model.layers[0].self_attn, []
    for key, parameter in attention.named_parameters():
        parameter.normal_(1 if "norm.weight" in key else 0, 0.25)
    module = attention.get_submodule(name)
    low_rank = attention.q_a_norm if hasattr(attention, "q_a_norm") else attention.q_a_layernorm
    for each in (model.layers[0].input_layernorm, low_rank, module):
        each.register_forward_hook(lambda _, __, result: seen.append(result[0]))
    model(inputs_embeds=torch.randn(1, tokens, 64), use_cache=False)
    return module, *seen


def v4_model(kind):
    experts = {"mlp_layer_types": ["moe"], "n_routed_experts": 6, "moe_intermediate_size": 8}
    config = transformers.DeepseekV4Config(layer_types=[kind], o_groups=1, o_lora_rank=8, **experts, **SIZES)
    return transformers.DeepseekV4Model(config)


def schedules(tokens, first_decode):
    """For each way through a sequence, the first token and the end of each call."""
    ends = [tokens], [3, tokens // 2 + 1, tokens - 6, tokens], range(first_decode, tokens + 1)
    return [list(itertools.pairwise([0, *each])) for each in ends]


def batch_of(backend, table, start, end):
    return table, backend.put(np.int32([end])), backend.put(np.int32([0, end - start])) if end - start > 1 else None


def angles_of(kind, tokens):
    return cuops.RopeSpec.from_config({"model_type": "deepseek_v4", "layer_types": [kind]}, layer=0).table(tokens)


def compressed(backend, module, hidden, angles, steps):
    """The row of each token. The table goes round as few pages as the longest step needs."""
    (ratio, width), tokens = module.position_bias.shape, len(hidden)
    pages = (max(end - start for start, end in steps) + ratio * width // module.head_dim) // PAGE_SIZE + 2
    caches = [backend.put(np.full((pages, PAGE_SIZE, 1, width), np.nan, np.float32)) for _ in range(2)]
    table = backend.put(np.arange(tokens // PAGE_SIZE + 1, dtype=np.int32)[None] % pages)
    arrays = {"bias": module.position_bias, "norm_weight": module.kv_norm.weight, "cos_sin_cache": angles}
    weights = {name: backend.put(np.asarray(getattr(array, "data", array))) for name, array in arrays.items()}
    projections, keys = [each(hidden).numpy() for each in (module.kv_proj, module.gate_proj)], []
    for start, end in steps:
        batch = batch_of(backend, table, start, end)
        _, slots = cuops.paged_slots(*batch, page_size=PAGE_SIZE)
        cuops.CacheAppend()(*[backend.put(each[start:end]) for each in projections], *caches, slots)
        keys.append(backend.get(backend.run(cuops.Compressor(ratio, out_dtype="float32"), *caches, *batch, **weights)))
    return np.concatenate(keys)


def chosen(backend, query, weights, keys, ratio, steps):
    """The indices of each token's keys. `keys` has a row for each token."""
    pages = len(keys) // ratio // PAGE_SIZE + 1
    cache = backend.put(np.full((pages, PAGE_SIZE, 132), 0xFF, np.uint8))
    table = backend.put(np.random.default_rng(0).permutation(pages)[None].astype(np.int32))
    query, scales = cuops.BlockQuant()(query)
    weights, indices = weights * scales[..., 0], []
    for start, end in steps:
        batch = batch_of(backend, table, start, end)
        _, slots = cuops.paged_slots(*batch, page_size=PAGE_SIZE, ratio=ratio)
        cuops.IndexAppend()(backend.put(keys[start:end]), cache, slots)
        rows = backend.put(query[start:end]), backend.put(weights[start:end])
        indices.append(backend.get(backend.run(cuops.Indexer(CHOSEN, ratio=ratio), *rows, cache, *batch)))
    return np.concatenate(indices)


def assert_same_choice(actual, expected):
    """But for a few keys near the last place, which FP8 swaps."""
    assert ((actual >= 0).sum(axis=1) == (expected >= 0).sum(axis=1)).all()
    swapped = np.array([len(set(ours) - set(theirs)) for ours, theirs in zip(actual, expected, strict=True)])
    assert swapped.max() <= 2
    assert swapped.sum() < 0.05 * (expected >= 0).sum()


@pytest.mark.parametrize(("kind", "tokens"), [(CSA, 27), (HCA, 259)])
def test_v4_compressor(backend, kind, tokens):
    module, hidden, _, expected = observed(v4_model(kind), "compressor", tokens)
    whole, *others = (
        compressed(backend, module, hidden, angles_of(kind, tokens), steps) for steps in schedules(tokens, tokens - 9)
    )
    ratio = module.compress_rate
    np.testing.assert_allclose(whole[ratio - 1 :: ratio], expected[0, 0, : tokens // ratio], atol=1e-4)
    for keys in others:
        assert_same_bits(keys, whole)


def test_v4_indexer(backend):
    tokens, angles = 101, angles_of(CSA, 101)
    module, hidden, low_rank, expected = observed(v4_model(CSA), "compressor.indexer", tokens)
    query = module.q_b_proj(low_rank).view(tokens, -1, 128).numpy()
    cuops.FusedRotary(128, is_neox=False, rotary_offset=64)(query, None, np.arange(tokens), angles)
    weights = module.scorer.weights_proj(hidden).numpy()
    whole, *others = (
        chosen(backend, query, weights, compressed(backend, module, hidden, angles, steps), 4, steps)
        for steps in schedules(tokens, tokens - 5)
    )
    assert_same_choice(whole, expected.numpy())
    for indices in others:
        assert_same_bits(indices, whole)


def test_v32_indexer(backend):
    tokens, config = 45, transformers.DeepseekV32Config(intermediate_size=8, **SIZES)
    module, hidden, low_rank, expected = observed(transformers.DeepseekV32Model(config), "indexer", tokens)
    query, keys = module.wq_b(low_rank).view(tokens, -1, 128).numpy(), module.k_norm(module.wk(hidden)).numpy()
    cuops.FusedRotary(128)(query, keys, np.arange(tokens), cuops.RopeSpec.from_config(config).table(tokens))
    weights = module.weights_proj(hidden).numpy()
    whole, *others = (chosen(backend, query, weights, keys, 1, steps) for steps in schedules(tokens, tokens - 5))
    # In some releases, a short row is filled with later keys, which attention then masks.
    assert_same_choice(whole, np.where(expected.numpy() > np.arange(tokens)[:, None], -1, expected))
    for indices in others:
        assert_same_bits(indices, whole)
