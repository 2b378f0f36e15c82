"""Llama with attn_implementation="flash_attention_2", against the same weights with SDPA."""

import sys

import torch
import transformers
from common import assert_agree, calling

DEVICE = sys.argv[1]
if DEVICE == "cpu":
    # transformers offers FlashAttention only beside a GPU. This is all that it is told wrongly.
    transformers.utils.import_utils.is_torch_mlu_available = lambda: True


def llama(implementation):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, initializer_range=0.1, **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation, dtype=torch.half)
    assert model.config._attn_implementation == implementation
    return model.to(DEVICE).eval()


def padded_batch():
    with calling("flash_attn_varlen_func", "pad_input"), torch.no_grad():
        logits = flash(tokens, attention_mask=mask).logits
    assert_agree(logits[mask], sdpa(tokens, attention_mask=mask).logits[mask], "a padded batch")


def packed_training_step():
    """SDPA takes the sequences one by one."""
    sequences = [row[kept] for row, kept in zip(tokens, mask, strict=True)]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": sequence.tolist()} for sequence in sequences])
    batch = {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in batch.items()}
    predicted = sum(len(sequence) - 1 for sequence in sequences)
    expected = sum(sdpa(each[None], labels=each[None]).loss * (len(each) - 1) for each in sequences) / predicted
    expected.backward()
    flash.train().gradient_checkpointing_enable()
    for names in (batch, ("input_ids", "labels", "position_ids")):  # the offsets are given, or found from the positions
        flash.zero_grad()
        with calling("flash_attn_varlen_func"):
            loss = flash(**{name: batch[name] for name in names}, use_cache=False).loss
        loss.backward()
        assert_agree(loss, expected, "the loss", 1e-3)
        for (name, parameter), other in zip(flash.named_parameters(), sdpa.parameters(), strict=True):
            assert_agree(parameter.grad, other.grad, f"the gradient of {name}")
    flash.eval()


def generation(prompts, kept, function):
    """SDPA scores the text that was generated, so that a near tie cannot send the two different ways."""
    options = {"max_new_tokens": 5, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    with calling(function):
        result = flash.generate(prompts, attention_mask=kept.long(), pad_token_id=0, **options)
    text, kept = result.sequences[:, :-1], torch.nn.functional.pad(kept, (0, 4), value=True)
    expected = sdpa(text, attention_mask=kept, position_ids=(kept.cumsum(1) - 1).clamp(min=0)).logits[:, -5:]
    assert_agree(torch.stack(result.logits, 1), expected, f"generation through {function}")


flash, sdpa = llama("flash_attention_2"), llama("sdpa")
tokens = torch.randint(64, (3, 20), device=DEVICE)
mask = (torch.arange(20) >= torch.tensor([[0], [13], [5]])).to(DEVICE)
padded_batch()
packed_training_step()
generation(tokens, mask, "flash_attn_varlen_func")
generation(tokens[:1], mask[:1], "flash_attn_func")
print("passed")
