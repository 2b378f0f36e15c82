"""Swap cuops into a pretrained transformers model, and generate the same tokens as before.

    python examples/swap_rotary.py [--model NAME_OR_FOLDER] [--prompt TEXT]

This suits models that are built like Llama, such as Mistral and Qwen3. It needs PyTorch and transformers.
"""

import argparse
import contextlib
import sys
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cuops


@contextlib.contextmanager
def cuops_rotary(model, max_length):
    """Within this block, the model rotates with one call for each layer, in place."""
    spec = cuops.RopeSpec.from_config(model.config)
    rotary, table = spec.op(), torch.from_numpy(spec.table(max_length)).to(model.device)

    # The model hands its layers a (cos, sin) pair. cuops does its own lookup, so the pair now holds what that takes.
    def embeddings(hidden_states, position_ids):
        return position_ids, table

    def apply(query, key, position_ids, table):
        rotary(query.transpose(1, 2), key.transpose(1, 2), position_ids, table)  # views of [B, H, S, D]: no copy
        return query, key

    with (
        mock.patch.object(model.model.rotary_emb, "forward", embeddings),
        mock.patch.object(sys.modules[type(model).__module__], "apply_rotary_pos_emb", apply),
    ):
        yield


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--new-tokens", type=int, default=32)
    options = parser.parse_args(argv)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    text = options.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = torch.tensor([tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template)], device=device)

    def generate(label):
        output = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=options.new_tokens, do_sample=False
        )
        tokens = output[0, prompt.shape[1] :].tolist()
        print(f"{label}: {tokenizer.decode(tokens, skip_special_tokens=True)!r}")
        return tokens

    before = generate("transformers")
    with cuops_rotary(model, prompt.shape[1] + options.new_tokens):
        after = generate("  with cuops")
    cuops.synchronize()
    if after != before:
        sys.exit("The tokens differ.")
    print(f"The same {len(after)} tokens, on {device}.")


if __name__ == "__main__":
    main()
