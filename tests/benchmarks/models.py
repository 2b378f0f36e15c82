"""Models of known shapes with random weights in bfloat16, and prompts for them."""

import torch
import transformers

_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "head_dim", "vocab_size")
MODELS = {
    "Llama-3.2-1B": ("llama", True, 16, 2048, 8192, 32, 64, 128256),
    "Qwen3-0.6B": ("qwen3", True, 28, 1024, 3072, 16, 128, 151936),
    "Llama-3-8B": ("llama", False, 32, 4096, 14336, 32, 128, 128256),
}


def build(name, **changes):
    family, is_tied, *sizes = MODELS[name]
    settings = {"num_key_value_heads": 8, "tie_word_embeddings": is_tied, "pad_token_id": 0, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(
        family, **{**dict(zip(_SIZES, sizes, strict=True)), **settings, **changes}
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def prompts(count, length):
    """Tokens and their mask. The shortest has about a quarter of the length, and is padded on the left."""
    tokens = torch.randint(1, 1000, (count, length), generator=torch.Generator().manual_seed(0))
    kept = torch.arange(length) >= torch.arange(count)[:, None] * (3 * length) // (4 * count)
    return tokens.cuda(), kept.long().cuda()
