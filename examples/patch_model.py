"""Patch a pretrained transformers model with one line, and stream its text before and after, with the speed.

    python examples/patch_model.py [--model NAME_OR_FOLDER] [--prompt TEXT] [--dtype float32]

It needs PyTorch and transformers. In 16 bits, a near tie between two tokens can go the other way.
"""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import cuops


def main(argv=None):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--new-tokens", type=int, default=128)
    dtypes = ("float32", "float16", "bfloat16")
    parser.add_argument("--dtype", choices=dtypes, default="float16" if device == "cuda" else "float32")
    options = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(device)
    text = options.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = torch.tensor([tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template)], device=device)

    def generate(label):
        settings = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": options.new_tokens, "do_sample": False}
        if device == "cuda":
            model.generate(prompt, **settings)  # the first call compiles and loads kernels
        print(f"\n{label}:")
        streamer, start = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True), time.perf_counter()
        tokens = model.generate(prompt, streamer=streamer, **settings)[0, prompt.shape[1] :].tolist()
        print(f"({len(tokens) / (time.perf_counter() - start):.0f} tokens per second)\n")
        return tokens

    before = generate("transformers")
    cuops.patch(model)
    after = generate("with cuops")
    if after == before:
        print(f"The same {len(after)} tokens, on {device}.")
    elif options.dtype == "float32":
        sys.exit("The tokens differ.")
    else:
        print(f"The tokens differ, as they may in {options.dtype}. To compare them, pass --dtype float32.")
    print(cuops.report(model))


if __name__ == "__main__":
    main()
