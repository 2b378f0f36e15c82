"""Continuous batching of a Llama model: prompts arrive at different steps and share a batch and a paged cache.

    python examples/continuous_batching.py [--model NAME_OR_FOLDER] [--seed N]

Prompts are prefilled in chunks, in the same call as the decoding sequences. A step that only decodes is one CUDA graph.
PyTorch does the matrix products, and cuops the rest. Each request has its own temperature and seed. The speed, and the
tokens of the greedy requests, are compared with transformers'.
"""

import argparse
import itertools
import sys
import time
from dataclasses import dataclass, field

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cuops

PAGE_SIZE, CHUNK, TOP_K, TOP_P = 16, 24, 50, 0.9
ARRIVALS = {  # at each step, a prompt and its temperature
    0: ("What is the capital of France?", 0),
    2: ("Count from one to ten.", 0),
    5: ("Why is the sky blue?", 0),
    9: ("Write a poem about rain.", 0.8),
}


@dataclass(eq=False)
class Request:
    prompt: list[int]
    temperature: float
    seed: int
    output: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0

    def pending(self):
        """The next tokens that are not in the cache: a chunk of the prompt, and later the last one generated."""
        return (self.prompt + self.output)[self.cached : self.cached + CHUNK]


class Engine:
    def __init__(self, model, max_batch, max_length):
        config, spec = model.config, cuops.RopeSpec.from_config(model.config)
        self.model, self.head_size, self.width = model, spec.head_size, max_length // PAGE_SIZE + 1
        self.table = spec.table(max_length, like=model.lm_head.weight)
        self.rotate_and_append, self.attend = cuops.RotaryAppend(spec.op()), cuops.PagedAttention()
        self.norm, self.activate = cuops.RmsNorm(eps=config.rms_norm_eps), cuops.GatedActivation(config.hidden_act)
        self.dtype = torch.float16 if model.device.type == "cuda" else model.dtype  # tensor cores take 16 bits
        self.free_pages = list(range(max_batch * self.width))
        shape = (len(self.free_pages), PAGE_SIZE, config.num_key_value_heads, spec.head_size)
        self.caches = torch.empty(config.num_hidden_layers, 2, *shape, dtype=self.dtype, device=model.device)

        # A sequence's seed and temperature are at its place in the batch.
        self.sample, self.seeds = cuops.Sampler(), self.tensor([0] * max_batch, torch.int64)
        self.temperatures = self.tensor([0] * max_batch, torch.float32)

        # A decode step reads a row for each sequence: its token, its length and its pages. A length of 0 is idle.
        self.rows = self.tensor([[0] * (2 + self.width)] * max_batch)
        self.decode = captured(lambda: self.forward(self.rows[:, 0], self.rows[:, 2:], self.rows[:, 1]), model.device)

    def tensor(self, numbers, dtype=torch.int32):
        return torch.tensor(list(numbers), dtype=dtype, device=self.model.device)

    @torch.no_grad()
    def forward(self, tokens, block_table, seq_lens, offsets=None):
        """Each sequence's next token. Without offsets, each has one token."""
        llama, sequences = self.model.model, (block_table, seq_lens, offsets)
        positions, slots = cuops.paged_slots(*sequences, page_size=PAGE_SIZE, token_num=len(tokens))
        x = llama.embed_tokens(tokens)
        residual = torch.zeros_like(x)
        for layer, caches in zip(llama.layers, self.caches, strict=True):
            attention, mlp = layer.self_attn, layer.mlp
            x = self.norm(x, layer.input_layernorm.weight, residual=residual)  # residual += x, and then its norm
            query, key, value = (
                project(x).to(self.dtype).unflatten(1, (-1, self.head_size))
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            self.rotate_and_append(query, key, value, positions, self.table, *caches, slots)
            x = attention.o_proj(self.attend(query, *caches, *sequences).flatten(1).to(x.dtype))
            x = self.norm(x, layer.post_attention_layernorm.weight, residual=residual)
            x = mlp.down_proj(self.activate(mlp.gate_proj(x), mlp.up_proj(x)))
        x = self.norm(x, llama.norm.weight, residual=residual)
        logits = self.model.lm_head(x if offsets is None else x[offsets[1:] - 1])
        # With its length as the position, a request draws the same numbers whatever else is in the batch.
        seeds, temperatures = self.seeds[: len(logits)], self.temperatures[: len(logits)]
        return self.sample(logits, seeds, seq_lens, temperature=temperatures, top_k=TOP_K, top_p=TOP_P)

    def step(self, batch):
        """Runs each request's pending tokens, and generates one for those that are through their prompt."""
        chunks = [request.pending() for request in batch]
        for request, chunk in zip(batch, chunks, strict=True):
            request.cached += len(chunk)
            while len(request.pages) * PAGE_SIZE < request.cached:
                request.pages.append(self.free_pages.pop())

        self.seeds[: len(batch)] = self.tensor([request.seed for request in batch], torch.int64)
        self.temperatures[: len(batch)] = self.tensor([request.temperature for request in batch], torch.float32)
        tokens, lengths = list(itertools.chain(*chunks)), [request.cached for request in batch]
        block_table = [request.pages + [-1] * (self.width - len(request.pages)) for request in batch]
        if len(tokens) == len(batch):
            rows = [[token, length, *pages] for token, length, pages in zip(tokens, lengths, block_table, strict=True)]
            self.rows.copy_(self.tensor(rows + [[0] * (2 + self.width)] * (len(self.rows) - len(rows))))
            chosen = self.decode()
        else:
            offsets = itertools.accumulate(map(len, chunks), initial=0)
            chosen = self.forward(*map(self.tensor, (tokens, block_table, lengths, offsets)))
        for request, token in zip(batch, chosen.tolist(), strict=False):
            if request.cached >= len(request.prompt):
                request.output.append(token)
        cuops.check_faults()  # free, now that the tokens have been waited for


def captured(function, device):
    """On a GPU, the function as one CUDA graph. cuops reads lengths on the device, so that graph serves every step."""
    if device.type != "cuda":
        return function
    function()  # compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()

    def replay():
        graph.replay()
        return result

    return replay


def serve(engine, prompts, new_tokens, stop_token):
    """Runs each (prompt, temperature, seed) from the step that is its key. Returns the outputs, and lines to print."""
    requests, batch, arrivals = {step: Request(*prompt) for step, prompt in prompts.items()}, [], []
    for step in itertools.count():
        if step in requests:
            decoding = sum(bool(request.output) for request in batch)
            arrivals.append(f"step {step}: a prompt of {len(requests[step].prompt)} tokens joins {decoding} decoding")
            batch.append(requests[step])
        if not batch and step > max(requests):
            return [request.output for request in requests.values()], arrivals
        if batch:
            engine.step(batch)
        for request in [each for each in batch if len(each.output) == new_tokens or stop_token in each.output]:
            batch.remove(request)
            engine.free_pages += request.pages


def generate(model, prompts, new_tokens, stop_token):
    """transformers' greedy outputs, for all prompts in one left-padded batch."""
    length = max(map(len, prompts))
    ids = torch.tensor([[0] * (length - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (length - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    greedy = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": stop_token, "pad_token_id": stop_token}
    rows = model.generate(ids, attention_mask=mask, max_new_tokens=new_tokens, **greedy)[:, length:].tolist()
    return [row[: row.index(stop_token) + 1] if stop_token in row else row for row in rows]


def timed(device, function, *arguments):
    if device == "cuda":
        function(*arguments)  # the first call compiles and loads kernels
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def encode(tokenizer, text):
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0, help="of the request that is sampled")
    options = parser.parse_args(argv)
    if options.new_tokens < 1:
        parser.error("--new-tokens needs to be at least 1")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    if model.config.model_type != "llama":
        parser.error(f"--model is a {model.config.model_type} model, but this engine runs Llama's layers")

    prompts = {
        step: (encode(tokenizer, text), temperature, options.seed) for step, (text, temperature) in ARRIVALS.items()
    }
    tokens = [prompt for prompt, _, _ in prompts.values()]
    engine = Engine(model, len(prompts), max(map(len, tokens)) + options.new_tokens)
    limits = options.new_tokens, tokenizer.eos_token_id
    (outputs, arrivals), seconds = timed(device, serve, engine, prompts, *limits)
    expected, their_seconds = timed(device, generate, model, tokens, *limits)

    print(*arrivals, sep="\n")
    greedy = 0
    for (text, temperature), output, theirs in zip(ARRIVALS.values(), outputs, expected, strict=True):
        print(f"\n> {text} (temperature {temperature})\n{tokenizer.decode(output, skip_special_tokens=True)}")
        if temperature == 0:
            greedy += len(output)
            if output != theirs:
                sys.exit(f"The tokens differ from those of transformers: {tokenizer.decode(theirs)!r}")
    speed, their_speed = sum(map(len, outputs)) / seconds, sum(map(len, expected)) / their_seconds
    print(f"\nThe same {greedy} tokens as transformers generates for the greedy requests, on {device}.")
    print(f"Tokens per second: {speed:.0f} here, and {their_speed:.0f} with transformers' generate.")


if __name__ == "__main__":
    main()
