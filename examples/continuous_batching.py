"""Continuous batching of a Llama model: prompts arrive at different steps and share a batch and a paged cache.

    python examples/continuous_batching.py [--model NAME_OR_FOLDER]

cuops rotates, appends to the cache, builds the masks and merges prefill with decode; PyTorch does the rest. The tokens
are compared with those that transformers generates for one prompt at a time.
"""

import argparse
import itertools
import sys
from dataclasses import dataclass, field

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cuops

PAGE_SIZE = 16
ARRIVALS = {0: "What is the capital of France?", 2: "Count from one to ten.", 5: "Why is the sky blue?", 9: "Hello!"}


@dataclass(eq=False)
class Request:
    prompt: list[int]
    output: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0

    def pending(self):
        """The tokens that are not in the cache yet: the prompt, and later the last one generated."""
        return (self.prompt + self.output)[self.cached :]

    def slots(self, start, stop):
        return [self.pages[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for i in range(start, stop)]


def attend(query, key, value, visible):
    heads_first = [x.transpose(0, 1)[None] for x in (query, key, value)]
    result = torch.nn.functional.scaled_dot_product_attention(*heads_first, attn_mask=visible, enable_gqa=True)
    return result[0].transpose(0, 1).contiguous()


class Engine:
    def __init__(self, model, pages, max_length):
        config, spec = model.config, cuops.RopeSpec.from_config(model.config)
        self.model, self.head_size = model, spec.head_size
        self.table = torch.from_numpy(spec.table(max_length)).to(model.device)
        self.rotate_and_append = cuops.RotaryAppend(spec.op())
        self.make_mask = cuops.AttnMaskQ()
        self.merge = cuops.MergePrefillDecode(config.num_attention_heads, spec.head_size)
        shape = (config.num_hidden_layers, 2, pages, PAGE_SIZE, config.num_key_value_heads, spec.head_size)
        self.caches = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self.free_pages = list(range(pages))

    def tensor(self, integers):
        return torch.tensor(list(integers), dtype=torch.int64, device=self.model.device)

    def visible(self, query_counts, key_counts):
        """The causal mask of a packed batch. PyTorch's attention wants it dense, where FlashMask would not."""
        offsets = [self.tensor(itertools.accumulate(counts, initial=0)) for counts in (query_counts, key_counts)]
        return cuops.mask_to_dense(self.make_mask(*offsets, kv_token_num=sum(key_counts)), sum(query_counts))

    @torch.no_grad()
    def step(self, batch):
        """Generates one token for each request."""
        tokens, positions, slots, history, counts, history_counts = [], [], [], [], [], []
        for request in batch:
            pending = request.pending()
            length = request.cached + len(pending)
            while len(request.pages) * PAGE_SIZE < length:
                request.pages.append(self.free_pages.pop())
            tokens += pending
            positions += range(request.cached, length)
            slots += request.slots(request.cached, length)
            counts.append(len(pending))
            # A decoding request reads its keys from the cache. A prefilling one has them all at hand.
            history_counts.append(length if request.cached else 0)
            history += request.slots(0, history_counts[-1])

        positions, slots, history = self.tensor(positions), self.tensor(slots), self.tensor(history)
        offsets = self.tensor(itertools.accumulate(counts, initial=0))
        prefill_lengths = self.tensor(0 if request.cached else len(request.prompt) for request in batch)
        lengths = (prefill_lengths, self.tensor(request.cached for request in batch), self.tensor(counts), offsets)
        prefill_mask, decode_mask = self.visible(counts, counts), self.visible(counts, history_counts)

        hidden = self.model.model.embed_tokens(self.tensor(tokens))
        for layer, caches in zip(self.model.model.layers, self.caches, strict=True):
            attention, x = layer.self_attn, layer.input_layernorm(hidden)
            projections = (attention.q_proj, attention.k_proj, attention.v_proj)
            query, key, value = (project(x).unflatten(1, (-1, self.head_size)) for project in projections)
            self.rotate_and_append(query, key, value, positions, self.table, *caches, slots)
            result = attend(query, key, value, prefill_mask)
            if len(history):
                self.merge(result, attend(query, *caches.flatten(1, 2)[:, history], decode_mask), *lengths)
            hidden = hidden + attention.o_proj(result.flatten(1))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))

        logits = self.model.lm_head(self.model.model.norm(hidden[offsets[1:] - 1]))
        for request, count, token in zip(batch, counts, logits.argmax(1).tolist(), strict=True):
            request.cached += count
            request.output.append(token)
        cuops.check_faults()  # free, now that the tokens have been waited for


def serve(model, waiting, new_tokens, stop_token):
    """Runs the requests in `waiting`, each from the step that is its key, until all have finished."""
    lengths = [len(request.prompt) + new_tokens for request in waiting.values()]
    engine = Engine(model, pages=sum(length // PAGE_SIZE + 1 for length in lengths), max_length=max(lengths))
    batch = []
    for step in range(max(waiting) + new_tokens):
        if step in waiting:
            print(f"step {step}: a prefill of {len(waiting[step].prompt)} tokens joins {len(batch)} decoding")
            batch.append(waiting[step])
        if batch:
            engine.step(batch)
        for request in [each for each in batch if len(each.output) == new_tokens or each.output[-1] == stop_token]:
            batch.remove(request)
            engine.free_pages += request.pages


def encode(tokenizer, text):
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--new-tokens", type=int, default=24)
    options = parser.parse_args(argv)
    if options.new_tokens < 1:
        parser.error("--new-tokens needs to be at least 1")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    if model.config.model_type != "llama":
        parser.error(f"--model is a {model.config.model_type} model, but this engine runs Llama's layers")

    requests = {step: Request(encode(tokenizer, text)) for step, text in ARRIVALS.items()}
    serve(model, requests, options.new_tokens, tokenizer.eos_token_id)

    greedy = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": tokenizer.eos_token_id}
    for text, request in zip(ARRIVALS.values(), requests.values(), strict=True):
        print(f"\n> {text}\n{tokenizer.decode(request.output, skip_special_tokens=True)}")
        ids = torch.tensor([request.prompt], device=device)
        alone = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=options.new_tokens, **greedy)
        if alone[0].tolist() != request.prompt + request.output:
            sys.exit(f"The tokens differ from those of transformers: {tokenizer.decode(alone[0, ids.shape[1] :])!r}")
    print(f"\nThe same tokens as transformers generates one prompt at a time, on {device}.")


if __name__ == "__main__":
    main()
