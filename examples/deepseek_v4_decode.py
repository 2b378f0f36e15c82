"""A whole DeepSeek-V4 attention layer: it compresses its keys, chooses among them, attends and projects.

    python examples/deepseek_v4_decode.py [--heads 16] [--batch 64]

The layer takes the random weights of transformers' module, fills its caches from a prompt, and decodes a few tokens,
which are checked against that module. On a GPU, the decode step is one CUDA graph, and is timed.
"""

import argparse
import copy
import sys

import torch
from transformers import DeepseekV4Config, DeepseekV4Model

import cuops

RATIO, WINDOW, PAGE_SIZE, ROTARY_DIM = 4, 128, 64, 64
CHUNK, RING, STEPS = 256, 512, 8  # a ring holds a chunk of the prompt and the window before it
TOLERANCE = 0.08  # the caches, the projection's input and its weight are each rounded to FP8's four bits
LEAST_SHARED = 0.9  # FP8 also swaps keys whose scores are close
SMALL = {"hidden_size": 128, "q_lora_rank": 64, "o_lora_rank": 128, "index_n_heads": 8, "index_topk": 32}


class KeyMaker:
    """One of the layer's two compressors, with the projections of each sequence's latest tokens."""

    def __init__(self, module, pages, angles):
        self.projection = torch.cat([module.kv_proj.weight, module.gate_proj.weight]).bfloat16()
        self.caches = self.projection.new_empty(2, pages, PAGE_SIZE, 1, len(self.projection) // 2)
        self.weights = {"bias": module.position_bias, "norm_weight": module.kv_norm.weight, "cos_sin_cache": angles}
        self.append, self.compress = cuops.CacheAppend(), cuops.Compressor(RATIO)

    def __call__(self, hidden, slots, *batch):
        self.append(*(hidden @ self.projection.T).chunk(2, -1), *self.caches, slots)
        return self.compress(*self.caches, *batch, **self.weights, token_num=len(hidden))


class Layer:
    def __init__(self, module, batch, most_tokens):
        config, device = module.config, module.sinks.device
        self.module, self.sinks = copy.deepcopy(module).bfloat16(), module.sinks
        self.angles = cuops.RopeSpec.from_config(config, layer=0).table(most_tokens, like=module.sinks)
        self.sequences = torch.arange(batch + 1, device=device)
        self.lengths = torch.zeros(batch, dtype=torch.int32, device=device)

        # Tokens are needed only for a while, so their table goes round a few pages. Compressed keys stay.
        ring, width = RING // PAGE_SIZE, most_tokens // (RATIO * PAGE_SIZE) + 1
        self.token_table = ring * self.sequences[:-1, None] + torch.arange(RATIO * width, device=device) % ring
        self.key_table = torch.arange(batch * width, device=device).view(batch, width)
        self.recent, self.compressed, self.index = (
            torch.empty(batch * pages, PAGE_SIZE, row_bytes, dtype=torch.uint8, device=device)
            for pages, row_bytes in ((ring, 584), (width, 584), (width, 132))
        )
        self.make_keys = KeyMaker(module.compressor, batch * ring, self.angles)
        self.make_index_keys = KeyMaker(module.compressor.indexer, batch * ring, self.angles)

        self.norm, self.quantise = cuops.RmsNorm(), cuops.BlockQuant()
        self.rotate, self.rotate_index = (
            cuops.FusedRotary(size, is_neox=False, rotary_offset=size - ROTARY_DIM) for size in (512, 128)
        )
        self.append, self.append_index = cuops.LatentAppend(), cuops.IndexAppend()
        self.choose, self.attend = cuops.Indexer(config.index_topk, ratio=RATIO), cuops.SparseAttention(512**-0.5)
        self.project = cuops.OutputProjection(*cuops.BlockQuant((128, 128))(module.o_a_proj.weight), config.o_groups)

    def store(self, hidden):
        """Adds the tokens `[B, S, hidden_size]` to all caches, and returns their positions."""
        self.lengths += hidden.shape[1]
        batch, hidden = (self.lengths, self.sequences * hidden.shape[1]), hidden.flatten(0, 1)
        sizes = {"page_size": PAGE_SIZE, "token_num": len(hidden)}
        positions, slots = cuops.paged_slots(self.token_table, *batch, **sizes)
        _, key_slots = cuops.paged_slots(self.key_table, *batch, **sizes, ratio=RATIO)  # -1 for three tokens in four

        rows = self.norm(self.module.kv_proj(hidden), self.module.kv_norm.weight)
        self.rotate(rows, None, positions, self.angles)
        self.append(rows, self.recent, slots)
        self.append(self.make_keys(hidden, slots, self.token_table, *batch), self.compressed, key_slots)
        self.append_index(self.make_index_keys(hidden, slots, self.token_table, *batch), self.index, key_slots)
        return positions

    def decode(self, hidden):
        """Takes `[B, hidden_size]`. Returns the layer's output, and the slots of the compressed keys that it chose."""
        module, indexer, batch = self.module, self.module.compressor.indexer, len(hidden)
        positions = self.store(hidden[:, None])
        low_rank = self.norm(module.q_a_proj(hidden), module.q_a_norm.weight)

        index_query = indexer.q_b_proj(low_rank).view(batch, -1, 128)
        self.rotate_index(index_query, None, positions, self.angles)
        index_query, scales = self.quantise(index_query)
        weights = indexer.scorer.weights_proj(hidden).float() * scales[..., 0]  # a constant factor changes no choice
        pages = self.index, self.key_table, self.lengths
        chosen = self.choose(index_query, weights, *pages, to_slots=(self.key_table, PAGE_SIZE))

        query = self.norm(module.q_b_proj(low_rank).view(batch, -1, 512), None)
        self.rotate(query, None, positions, self.angles)
        last_tokens = self.token_table, self.lengths, self.sequences * WINDOW
        window = cuops.paged_slots(*last_tokens, page_size=PAGE_SIZE, token_num=batch * WINDOW)[1].view(batch, WINDOW)
        out = self.attend(query, self.recent, window, extra=(self.compressed, chosen), sinks=self.sinks)
        out = self.project(out, positions, self.angles)  # which also undoes the rotation of the values
        return module.o_b_proj(out.flatten(1)), chosen


def random_model(heads, sizes, device):
    """Of one layer, in which all but the attention is tiny."""
    rest = {"vocab_size": 8, "n_routed_experts": 6, "moe_intermediate_size": 8, "hc_mult": 1}
    layer = {"num_hidden_layers": 1, "layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"]}
    with torch.device(device):
        config = DeepseekV4Config(num_attention_heads=heads, o_groups=heads // 8, **layer, **rest, **sizes)
        model = DeepseekV4Model(config)
    for name, parameter in model.layers[0].self_attn.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.5, 1.5)
        else:
            parameter.normal_(std=parameter.shape[-1] ** -0.5 if "proj" in name else 1)
    return model


def as_graph(step, argument):
    """The same function as a CUDA graph, whose replays write to the same results."""
    graph, held = torch.cuda.CUDAGraph(), argument.clone()
    with torch.cuda.graph(graph):
        results = step(held)

    def replay(argument):
        held.copy_(argument)
        graph.replay()
        return results

    return replay


def expected(model, hidden, chosen):
    """For the last tokens of one sequence: the output of transformers' attention in float32, if it reads the `chosen`
    keys, and the share of those that it would choose itself."""
    module, hidden, found = model.layers[0].self_attn, hidden[None].float(), {}

    def swap_choice(_, __, own):
        found["shared"] = (chosen[..., None] == own[0, -len(chosen) :, None]).any(-1).float().mean().item()
        own[0, -len(chosen) :] = chosen

    model.layers[0].input_layernorm.register_forward_hook(lambda *_: hidden)
    module.compressor.indexer.register_forward_hook(swap_choice)
    module.register_forward_hook(lambda _, __, results: found.update(out=results[0][0, -len(chosen) :]))
    model(inputs_embeds=hidden, use_cache=False)  # which makes the masks and angles
    return found["out"], found["shared"]


def microseconds(layer, step, hidden, repeats=50):
    """Of the last step, again and again. Caches and weights stay in the L2 cache, as far as they fit."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        layer.lengths -= 1
        step(hidden)
    end.record(), end.synchronize()
    return 1000 * start.elapsed_time(end) / repeats


@torch.no_grad()
def main(argv=None):
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--heads", type=int, default=16, choices=(8, 16, 32, 64, 128), help="on this GPU (default: 16)")
    parser.add_argument("--batch", type=int, default=64 if on_gpu else 2, help="sequences (default: 64 on a GPU)")
    options = parser.parse_args(argv)
    if options.batch < 1:
        parser.error("--batch needs to be at least 1")
    torch.manual_seed(0)
    device, tokens, sizes = ("cuda", 4096, {}) if on_gpu else ("cpu", 600, SMALL)
    model = random_model(options.heads, sizes, device)
    hidden = torch.randn(options.batch, tokens, model.config.hidden_size, dtype=torch.bfloat16, device=device)
    place = torch.cuda.get_device_name() if on_gpu else "the CPU, in NumPy"
    keys = f"the last {WINDOW} tokens and {model.config.index_topk} of {tokens // RATIO} compressed keys"
    print(f"{options.batch} sequences of {options.heads} heads, each over {keys}, on {place}.\n")

    layer = Layer(model.layers[0].self_attn, options.batch, tokens)
    for chunk in hidden[:, : -STEPS - 1].split(CHUNK, 1):
        layer.store(chunk)
    layer.decode(hidden[:, -STEPS - 1])  # compiles what the graph needs
    step = as_graph(layer.decode, hidden[:, 0]) if on_gpu else layer.decode
    results = [[array[-1].clone() for array in step(token)] for token in hidden[:, -STEPS:].unbind(1)]
    cuops.synchronize()

    out, slots = map(torch.stack, zip(*results, strict=True))  # of the last sequence, whose pages lie in a row
    wanted, shared = expected(model, hidden[-1], slots - PAGE_SIZE * layer.key_table[-1, 0])
    error = ((out - wanted).norm() / wanted.norm()).item()
    print(f"Keys that transformers chooses too   {shared:.1%}\nRelative error with the same keys    {error:.3f}")
    if not (error < TOLERANCE and shared > LEAST_SHARED):
        sys.exit("The layer differs from transformers' module.")
    if on_gpu:
        print(f"One step, as a CUDA graph            {microseconds(layer, step, hidden[:, -1]):.0f} us")


if __name__ == "__main__":
    main()
