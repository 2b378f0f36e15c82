"""A LoRA step of a model of Llama-3.2-1B's shape, on 16 packed texts of 1024 tokens, with gradient checkpointing.

The weights are random, in bfloat16. The adapters are PEFT's, of rank 16, and AdamW updates them. Times are by the wall
clock. Without the flash-attn package, "FA2" is PyTorch's own build of FlashAttention-2's kernels.
"""

import contextlib
import functools
import gc
import sys
import time
from unittest import mock

import pytest

torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))

from cases import peer  # noqa: E402
from timing import REST  # noqa: E402

import cuops  # noqa: E402

pytestmark = pytest.mark.gpu
TEXTS, LENGTH, DEVICE = 16, 1024, "cuda"
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
ADAPTERS = {"adapters on query and value": ["q_proj", "v_proj"], "adapters on all projections": "all-linear"}
CONTENDERS = ["cuops", "FA2", "Liger with FA2", "Liger with FA2, and its fused loss"]


def pytorchs_fa2(module, query, key, value, mask, *, cu_seq_lens_q, max_length_q, scaling, **options):
    heads = [each.squeeze(0).transpose(0, 1) for each in (query, key, value)]
    sizes = cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q
    return torch.ops.aten._flash_attention_forward(*heads, *sizes, 0.0, True, False, scale=scaling)[0][None], None


def fa2():
    if transformers.utils.is_flash_attn_2_available():
        return "flash_attention_2"
    transformers.AttentionInterface.register("pytorchs_fa2", pytorchs_fa2)
    return "pytorchs_fa2"


@contextlib.contextmanager
def contender(name, adapters):
    """Gives a function that takes one step, and returns its loss."""
    gc.collect()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_key_value_heads=8, tie_word_embeddings=True, **SIZES)
    with torch.device(DEVICE):
        attention = fa2() if "FA2" in name else "sdpa"
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation=attention
        )
    texts = [{"input_ids": text} for text in torch.randint(1000, (TEXTS, LENGTH)).tolist()]
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(texts)
    batch = {key: value.to(DEVICE) if torch.is_tensor(value) else value for key, value in batch.items()}

    # Liger changes transformers' own module, which this puts back.
    with mock.patch.dict(vars(sys.modules[type(model).__module__])):
        if "Liger" in name:
            patch = peer("liger_kernel.transformers").apply_liger_kernel_to_llama
            patch(model=model, fused_linear_cross_entropy="fused" in name)
        model.gradient_checkpointing_enable()
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=ADAPTERS[adapters])).train()
        if name == "cuops":
            cuops.patch(model)
        optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], fused=True)

        def step():
            loss = model(**batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        yield step
        if name == "cuops":
            assert "fell back" not in str(cuops.report(model)), cuops.report(model)


def peak_of(step):
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("name", CONTENDERS)
@pytest.mark.parametrize("adapters", ADAPTERS)
def test_lora_step(record, adapters, name):
    with contender(name, adapters) as step:
        benchmark = record("A patched model, LoRA step", f"{TEXTS} x {LENGTH}, {adapters}", name)
        benchmark.pedantic(step, setup=functools.partial(time.sleep, REST), rounds=3, warmup_rounds=1)
        benchmark.extra_info["peak_bytes"] = peak_of(step)


@pytest.mark.parametrize("adapters", ADAPTERS)
def test_loss_and_peak_memory_are_those_with_fa2(adapters):
    def run(name):
        with contender(name, adapters) as step:
            return [step(), step()], peak_of(step)

    (losses, peak), (expected, most) = run("cuops"), run("FA2")
    assert losses == pytest.approx(expected, rel=2e-3)
    assert peak <= most
