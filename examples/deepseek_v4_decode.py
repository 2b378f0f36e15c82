"""One decode step of a DeepSeek-V4 attention layer, from the rotary to the FP8 output projection.

    python examples/deepseek_v4_decode.py [--heads 16] [--batch 64]

Weights and caches are random, and so are the slots that the model's indexer would choose. The step is checked against
plain PyTorch. On a GPU it is also timed, beside the same step with FlashMLA and DeepGEMM if those are installed.
"""

import argparse
import importlib
import sys

import torch

import cuops

HEAD_SIZE, ROTARY_DIM, ROW_BYTES, PAGE_SIZE = 512, 64, 584, 64
WINDOW, CHOSEN, COMPRESSED = 128, 512, 1024  # a query sees the last 128 tokens, and 512 of the compressed older ones
GROUP_HEADS, SCALE = 8, HEAD_SIZE**-0.5
TOLERANCE = 0.08  # the caches, the projection's input and its weight are each rounded to FP8's four bits


class Layer:
    def __init__(self, heads, batch, rank, device):
        def normal(*shape):
            return torch.randn(shape, device=device).bfloat16()

        def filled_cache(rows):
            cache = torch.empty(len(rows) // PAGE_SIZE, PAGE_SIZE, ROW_BYTES, dtype=torch.uint8, device=device)
            cuops.LatentAppend()(rows, cache, torch.arange(len(rows), device=device))
            return cache

        self.groups, sequences = heads // GROUP_HEADS, torch.arange(batch, device=device)[:, None]
        self.query, self.row, self.sinks = (
            normal(batch, heads, HEAD_SIZE),
            normal(batch, 1, HEAD_SIZE),
            normal(heads).float(),
        )
        self.weight = normal(self.groups * rank, GROUP_HEADS * HEAD_SIZE) / 64
        self.positions = 4 * COMPRESSED + sequences[:, 0]
        spec = cuops.RopeSpec.from_config({"model_type": "deepseek_v4"}, layer=0)
        self.table = spec.table(4 * COMPRESSED + batch, like=self.query)

        # Each sequence has a ring of WINDOW slots in one cache, and COMPRESSED slots in the other.
        self.recent_rows, self.older_rows = normal(batch * WINDOW, HEAD_SIZE), normal(batch * COMPRESSED, HEAD_SIZE)
        self.recent, self.older = filled_cache(self.recent_rows), filled_cache(self.older_rows)
        self.new_slots = sequences[:, 0] * WINDOW + self.positions % WINDOW
        self.recent_slots = (sequences * WINDOW + torch.arange(WINDOW, device=device)).int()
        self.older_slots = (sequences * COMPRESSED + torch.rand(batch, COMPRESSED).topk(CHOSEN)[1].to(device)).int()

        self.fp8_weight = cuops.BlockQuant((128, 128))(self.weight)
        self.rotate = cuops.FusedRotary(HEAD_SIZE, is_neox=False, rotary_offset=HEAD_SIZE - ROTARY_DIM)
        self.append, self.attend = cuops.LatentAppend(), cuops.SparseAttention(SCALE)
        self.project = cuops.OutputProjection(*self.fp8_weight, self.groups)

    def rotate_and_append(self, query, row):
        self.rotate(query, row, self.positions, self.table)
        self.append(row[:, 0], self.recent, self.new_slots)

    def step(self, query, row):
        self.rotate_and_append(query, row)
        out = self.attend(query, self.recent, self.recent_slots, extra=(self.older, self.older_slots), sinks=self.sinks)
        return self.project(out, self.positions, self.table)  # which also undoes the rotation of the values

    def expected(self):
        """In float32, with nothing quantised."""
        turn = torch.complex(*self.table[self.positions, None].chunk(2, -1))

        def rotated(x, turn):
            pairs = torch.view_as_complex(x[..., -ROTARY_DIM:].float().unflatten(-1, (-1, 2)).contiguous())
            return torch.cat([x[..., :-ROTARY_DIM].float(), torch.view_as_real(pairs * turn).flatten(-2)], -1)

        recent = self.recent_rows.float().index_put((self.new_slots,), rotated(self.row, turn)[:, 0])
        keys = torch.cat([recent[self.recent_slots], self.older_rows[self.older_slots].float()], 1)
        logits = SCALE * rotated(self.query, turn) @ keys.mT
        weights = torch.cat([logits, self.sinks[:, None].expand(len(keys), -1, 1)], -1).softmax(-1)[..., :-1]
        out = rotated(weights @ keys, turn.conj()).reshape(len(keys), self.groups, -1)
        return torch.einsum("tgr,gnr->tgn", out, self.weight.float().unflatten(0, (self.groups, -1)))


def step_with_peers(layer):
    """Or None if they are not installed. They have no rotary, append or quantiser, so those stay cuops'."""
    try:
        flash_mla = importlib.import_module("vllm.third_party.flashmla.flash_mla_interface")
        deep_gemm = importlib.import_module("deep_gemm")
    except ImportError:
        return None
    (batch, heads, _), schedule = layer.query.shape, flash_mla.get_mla_metadata()[0]
    padded = layer.query.new_zeros(batch, 1, max(heads, 64), HEAD_SIZE)  # FlashMLA takes no fewer heads
    options = {
        "indices": layer.recent_slots[:, None],
        "extra_k_cache": layer.older[:, :, None],
        "extra_indices_in_kvcache": layer.older_slots[:, None],
        "attn_sink": torch.nn.functional.pad(layer.sinks, (0, padded.shape[2] - heads)),
    }
    quantise, weight = (
        cuops.InverseRopeQuant(layer.groups),
        [a.unflatten(0, (layer.groups, -1)) for a in layer.fp8_weight],
    )

    def step(query, row):
        layer.rotate_and_append(query, row)
        padded[:, 0, :heads] = query
        arguments = padded, layer.recent[:, :, None], None, None, HEAD_SIZE, schedule
        out, _ = flash_mla.flash_mla_with_kvcache(*arguments, softmax_scale=SCALE, is_fp8_kvcache=True, **options)
        result = query.new_empty(batch, layer.groups, weight[0].shape[1])
        deep_gemm.fp8_einsum("bhr,hdr->bhd", quantise(out[:, 0, :heads], layer.positions, layer.table), weight, result)
        return result

    return step


def microseconds(step, *arguments, repeats=50):
    """Of one of many steps in a CUDA graph. Their caches and weights stay in the L2 cache, as far as they fit."""
    graph, (start, end) = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            step(*arguments)
    graph.replay(), start.record(), graph.replay(), end.record(), end.synchronize()
    return 1000 * start.elapsed_time(end) / repeats


def main(argv=None):
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--heads", type=int, default=16, choices=(8, 16, 32, 64, 128), help="on this GPU (default: 16)")
    parser.add_argument("--batch", type=int, default=64 if on_gpu else 2, help="sequences (default: 64 on a GPU)")
    options = parser.parse_args(argv)
    if options.batch < 1:
        parser.error("--batch needs to be at least 1")
    torch.manual_seed(0)
    layer = Layer(options.heads, options.batch, *((1024, "cuda") if on_gpu else (128, "cpu")))
    place = torch.cuda.get_device_name() if on_gpu else "the CPU, in NumPy"
    print(f"{options.batch} sequences of {options.heads} heads, each over {WINDOW} + {CHOSEN} keys, on {place}.\n")

    expected = layer.expected()
    for name, step in {"cuops": layer.step, "FlashMLA and DeepGEMM": on_gpu and step_with_peers(layer)}.items():
        if not step:
            print(f"{name:<24}{'not installed' if on_gpu else 'need a GPU'}")
            continue
        arguments = layer.query.clone(), layer.row.clone()  # the rotation is in place
        error = ((step(*arguments) - expected).norm() / expected.norm()).item()
        cuops.synchronize()
        print(
            f"{name:<24}relative error {error:.3f}" + (f"{microseconds(step, *arguments):>8.1f} us" if on_gpu else "")
        )
        if not error < TOLERANCE:
            sys.exit(f"The step with {name} differs from plain PyTorch.")


if __name__ == "__main__":
    main()
