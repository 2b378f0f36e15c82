"""Context-parallel attention: each rank holds a part of the keys, and MergeStates puts the results together.

The backward pass needs no merge: with the merged result and its LSE, each rank gets the gradients of its own keys, and
its share of the query's.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

With a GPU for each rank it uses NCCL. With fewer, or none, it uses gloo. Ranks may share one kernel cache.
"""

import os
import sys

import torch
import torch.distributed as dist

import cuops

TOKENS, HEADS, HEAD_SIZE = 512, 8, 128
RESULTS = ("out", "d_query", "d_key", "d_value")


def gather(tensor):
    """Every rank's tensor, stacked. gloo sends host memory."""
    sent = (tensor if dist.get_backend() == "nccl" else tensor.cpu()).contiguous()
    stacked = sent.new_empty(dist.get_world_size(), *sent.shape)
    dist.all_gather(list(stacked), sent)
    return stacked.to(tensor.device)


def in_one_process(query, key, value, d_out):
    """The result and its three gradients, by PyTorch in float64."""
    inputs = [x.double().requires_grad_() for x in (query, key, value)]
    heads_first = [x.transpose(0, 1) for x in inputs]
    out = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(0, 1)
    return out.detach(), *torch.autograd.grad(out, inputs, d_out.double())


def main():
    if "LOCAL_RANK" not in os.environ:
        sys.exit(f"Start this with torchrun:\n    torchrun --standalone --nproc-per-node 2 {sys.argv[0]}")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    rank, ranks, backend = dist.get_rank(), dist.get_world_size(), dist.get_backend()

    # Every rank draws the same sequence, and moves only its own keys and values to its device.
    generator = torch.Generator().manual_seed(0)
    query, key, value, d_out = torch.randn(4, TOKENS, HEADS, HEAD_SIZE, generator=generator).half()
    mine = torch.arange(TOKENS).tensor_split(ranks)[rank]

    # Causal attention takes the last query to stand at the last key. Here it stands `later` keys further on, so each
    # query sees that many more. One that comes before them all gets an LSE of -inf: an empty side of the merge.
    later = TOKENS - 1 - int(mine[-1])
    attend = cuops.Attention(causal=False, window=(-1, later))
    inputs = [x.to(device) for x in (query, key[mine], value[mine])]
    partial, lse = attend(*inputs, return_lse=True)

    merge = cuops.MergeStates(lse_layout="TH", lse_base="e")
    merged, merged_lse = merge.many(gather(partial), gather(lse))

    d_query, d_key, d_value = attend.backward(d_out.to(device), *inputs, merged, merged_lse)
    d_query = gather(d_query).float().sum(0)
    cuops.synchronize()

    whole, *gradients = in_one_process(query, key, value, d_out)
    pairs = zip(
        (merged, d_query, d_key, d_value), (whole, gradients[0], *[x[mine] for x in gradients[1:]]), strict=True
    )
    errors = torch.stack([(ours - exact.to(device)).abs().max() / exact.abs().max() for ours, exact in pairs])
    errors = gather(errors).amax(0).tolist()
    dist.destroy_process_group()
    listed = ", ".join(f"{name} {error:.1e}" for name, error in zip(RESULTS, errors, strict=True))
    if not all(error < 3e-3 for error in errors):
        sys.exit(f"The results differ from those of one process: {listed}")
    if rank == 0:
        print(f"{ranks} ranks on {device.type} with {backend} match one process, within: {listed}.")


if __name__ == "__main__":
    main()
