"""Small transformers models with random weights, and a way to see which ops a call runs."""

import collections
import contextlib
from unittest import mock

import pytest

import cuops
from cuops._core import Op

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

LAYERS, VOCABULARY, WINDOW = 2, 64, 4
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}

FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "mixtral": {"num_local_experts": 4},
    "qwen2": {"use_sliding_window": True, **_SLIDING},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, **_EXPERTS},
    "gemma2": {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 20, **_SLIDING},
    "gemma3_text": {"query_pre_attn_scalar": 20, **_SLIDING},
    "phi3": {"partial_rotary_factor": 0.5},
    "olmo2": {},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **_SLIDING},
    "deepseek_v3": {
        **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
        **{"num_key_value_heads": 4, "head_dim": 8, **_EXPERTS, **_LATENT},
    },
}
OTHER_FAMILIES = {
    "modernbert": {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2},
    "llama4_text": {"attention_chunk_size": WINDOW, "intermediate_size_mlp": 96, "num_local_experts": 2},
    "gemma4_text": {
        **{"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16, "global_head_dim": 32},
        **_SLIDING,
    },
}


def with_variants(usual, *others):
    """As the parameters of a test. Plain `make test` runs only the usual ones."""
    return [*usual, *[pytest.param(each, marks=pytest.mark.variant) for each in others if each not in usual]]


SOME_FAMILIES = with_variants(["llama", "qwen3_moe", "gemma2", "phi3", "olmo2", "gpt_oss", "deepseek_v3"], *FAMILIES)
"""The others, which are variants, differ from these only in details."""


def config_of(family, **changes):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    common = {**sizes, **tokens, "head_dim": 16, "num_hidden_layers": LAYERS}
    return transformers.AutoConfig.for_model(
        family, **{**common, **(FAMILIES | OTHER_FAMILIES).get(family, {}), **changes}
    )


def build(family, attention="eager", *, auto=transformers.AutoModelForCausalLM, config=None, **changes):
    """The same weights every time. They are large enough for attention not to be flat, and no norm's are all alike."""
    torch.manual_seed(0)
    model = auto.from_config(config or config_of(family, **changes), attn_implementation=attention).eval()
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        spread, mean = (0.3, 0.7) if weight.ndim == 1 else (0.15, 0)
        weight.data.normal_(mean, spread, generator=generator)
    return model


def patched(*arguments, **options):
    model = build(*arguments, **options)
    cuops.patch(model)
    return model


def batch(padding=None, length=9, device="cpu"):
    """Three rows of tokens, and which of them count."""
    tokens = torch.randint(2, VOCABULARY, (3, length), generator=torch.Generator().manual_seed(length))
    kept = torch.arange(length) >= torch.tensor([[0], [3], [length - 2]])
    holes = kept.clone().index_fill(1, torch.tensor([length - 4]), False)
    kept = {None: torch.ones_like(kept), "left": kept, "right": kept.flip(1), "holes": holes}[padding]
    return tokens.to(device), kept.long().to(device)


@contextlib.contextmanager
def counting_ops():
    """Counts the calls that have returned, by the op's class."""
    counts = collections.Counter()

    def counted(run):
        def method(op, values):
            result = run(op, values)
            if result is not None:
                counts[type(op).__name__.removesuffix("WithCopy")] += 1
            return result

        return method

    with mock.patch.multiple(Op, _run=counted(Op._run), _run_if_known=counted(Op._run_if_known)):
        yield counts


def assert_close(actual, expected, tolerance=1e-4):
    """Relative to the largest value."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


@torch.no_grad()
def prefill_and_decode(model, padding, cache="dynamic"):
    """The logits of the tokens that count: of a prefill, of a chunk, and of three single steps."""
    (tokens, kept), (more, _) = batch(padding, device=model.device), batch(length=5, device=model.device)
    tokens, kept = torch.cat([tokens, more], 1), torch.cat([kept, torch.ones_like(more)], 1)
    if cache == "static":
        past = transformers.StaticCache(config=model.config, max_cache_len=20)
    else:
        past = transformers.DynamicCache(config=model.config)
    logits = []
    for start, end in ((0, 9), (9, 11), (11, 12), (12, 13), (13, 14)):
        mask = kept[:, :end] if padding else None
        logits.append(model(tokens[:, start:end], attention_mask=mask, use_cache=True, **{CACHE: past}).logits)
    return torch.cat(logits, 1)[kept.bool()]


STEPS = 5
CACHE = (
    "cache" if "cache" in transformers.modeling_outputs.CausalLMOutputWithPast.__annotations__ else "past_key_values"
)
"""The keyword of a model's cache, which transformers has renamed."""
