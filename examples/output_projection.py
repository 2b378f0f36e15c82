"""DeepSeek-V4's output projection in FP8 against bfloat16: error and time.

    python examples/output_projection.py [shard.safetensors] [--groups 8]

It takes the first `wo_a` of a checkpoint's shard, or writes a random one. On a GPU, where the bfloat16 side needs
PyTorch, it runs 64 decode tokens and 16384 prefill tokens. Otherwise it runs a few in NumPy.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

import cuops

HEAD_SIZE, ROTARY_DIM = 512, 64
# safetensors' own NumPy reader has no FP8. The format is a length, a JSON header and the data, and cuops takes bytes.
DTYPES = {"F8_E4M3": np.uint8, "F8_E8M0": np.uint8, "F32": np.float32}


def write_random(path, rows, columns):
    matrix = np.random.default_rng(0).standard_normal((rows, columns), np.float32) / columns**0.5
    weight, scale = cuops.BlockQuant((128, 128), scales="ue8m0")(matrix)
    header, end = {}, 0
    for name, dtype, array in (("weight", "F8_E4M3", weight), ("scale", "F8_E8M0", scale)):
        start, end = end, end + array.nbytes
        header[f"layers.0.attn.wo_a.{name}"] = {"dtype": dtype, "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + weight.tobytes() + scale.tobytes())


def read_wo_a(path):
    """The weight and its scales. Nothing else of the file is read."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length < path.stat().st_size:
            raise ValueError("it is not a safetensors file")
        header = json.loads(file.read(length))

    def read(name):
        dtype, shape, (start, _) = (header[name][key] for key in ("dtype", "shape", "data_offsets"))
        if dtype not in DTYPES:
            raise ValueError(f"{name} is {dtype}, but needs to be one of {', '.join(DTYPES)}")
        return np.fromfile(path, DTYPES[dtype], np.prod(shape), offset=8 + length + start).reshape(shape)

    for name in header:
        layer, _, suffix = name.rpartition("wo_a.")
        if suffix in ("scale", "weight_scale_inv") and f"{layer}wo_a.weight" in header:
            return read(f"{layer}wo_a.weight"), read(name)
    raise ValueError("it has no wo_a.weight with a wo_a.scale beside it")


class NumPy:
    name, token_counts, repeats = "the CPU, in NumPy (no GPU that PyTorch can use)", (8, 64), 1
    put = staticmethod(np.copy)

    def get(self, array):
        return array.astype(np.float32)

    def einsum(self, x, weight):
        return (self.get(x).swapaxes(0, 1) @ self.get(weight).swapaxes(1, 2)).swapaxes(0, 1).astype(x.dtype)


class Torch:
    token_counts, repeats = (64, 16384), 20

    def __init__(self, device, name):
        import torch

        self.torch, self.device, self.name = torch, device, name

    def put(self, array):
        if array.dtype == bfloat16:
            return self.put(array.view(np.int16)).view(self.torch.bfloat16)
        return self.torch.from_numpy(array).to(self.device)

    def get(self, array):
        return array.float().cpu().numpy()

    def einsum(self, x, weight):
        return self.torch.einsum("tgr,gnr->tgn", x, weight)


def choose_library():
    try:
        import torch
    except ImportError:
        return NumPy()
    return Torch("cuda", torch.cuda.get_device_name()) if torch.cuda.is_available() else NumPy()


def compare(library, weight, scale, groups):
    """Yields tokens, format, relative error and seconds."""
    fp8 = cuops.OutputProjection(library.put(weight), library.put(scale), groups)
    dense = cuops.BlockQuant((128, 128)).dequantize(weight, scale).reshape(groups, -1, weight.shape[1])
    dense_bfloat16 = library.put(dense.astype(bfloat16))
    unrotate = cuops.FusedRotary(HEAD_SIZE, is_neox=False, rotary_offset=HEAD_SIZE - ROTARY_DIM, inverse=True)

    def in_bfloat16(o, positions, table):
        x, _ = unrotate(o, None, positions, table)  # in place, which spares this side a pass over memory
        return library.einsum(x.reshape(len(o), groups, -1), dense_bfloat16)

    # Errors are measured against float32 on 64 tokens, which longer inputs repeat.
    table = cuops.RopeSpec.from_config({"model_type": "deepseek_v4"}, layer=0).table(64)
    heads = groups * weight.shape[1] // HEAD_SIZE
    sample = np.random.default_rng(1).standard_normal((64, heads, HEAD_SIZE)).astype(bfloat16)
    x, _ = unrotate(sample.astype(np.float32), None, np.arange(64), table)
    exact = NumPy().einsum(x.reshape(64, groups, -1), dense)

    for tokens in library.token_counts:
        positions = library.put(np.arange(tokens) % 64)
        for name, project in (("bfloat16", in_bfloat16), ("FP8", fp8)):
            arguments = (library.put(sample)[positions], positions, library.put(table))
            error = np.linalg.norm(library.get(project(*arguments)[:64]) - exact[:tokens])
            start = time.perf_counter()
            for _ in range(library.repeats):
                project(*arguments)
            cuops.synchronize()
            yield tokens, name, error / np.linalg.norm(exact[:tokens]), (time.perf_counter() - start) / library.repeats


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="a safetensors file with a wo_a (default: a random one)")
    parser.add_argument("--groups", type=int, default=8, help="o_groups in the model's config.json (default: 8)")
    options = parser.parse_args(argv)
    library = choose_library()

    with tempfile.TemporaryDirectory() as folder:
        path = options.file or Path(folder, "random.safetensors")
        try:
            if not options.file:
                rank, columns = (128, 512) if isinstance(library, NumPy) else (1024, 4096)
                write_random(path, options.groups * rank, columns)
            weight, scale = read_wo_a(path)
        except (OSError, ValueError) as error:
            sys.exit(f"Cannot use {path}: {error}")

    print(f"wo_a {list(weight.shape)} from {path.name}, in {options.groups} groups, on {library.name}.\n")
    print(f"{'tokens':>6}  {'format':<10}{'relative error':>14}{'time, Python included':>24}")
    for tokens, name, error, seconds in compare(library, weight, scale, options.groups):
        print(f"{tokens:>6}  {name:<10}{error:>14.1e}{seconds * 1e6:>21.0f} us")


if __name__ == "__main__":
    main()
