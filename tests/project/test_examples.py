"""Every example runs, and notices a wrong result. Examples choose their device, so a test says which it expects."""

import contextlib
import functools
import importlib.util
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from backends import FP8, gpu_problem

import cuops

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_EXAMPLES = {"patch_model": ["--dtype", "float32"], "continuous_batching": []}


def environment(device, **variables):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    return {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **hidden, **variables}


def run(*command, env):
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            output, errors = process.communicate(timeout=180)
        finally:
            process.terminate()  # and not kill: torchrun has to stop its ranks
    assert process.returncode == 0, output + errors
    return output


def load(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def plant_wrong_pairing(monkeypatch):
    monkeypatch.setattr(cuops.RopeSpec, "op", functools.partialmethod(cuops.RopeSpec.op, is_neox=False))


def plant_missing_causal_rule(monkeypatch):
    monkeypatch.setattr(cuops, "PagedAttention", functools.partial(cuops.PagedAttention, causal=False))


# The demo


def test_demo(device):
    output = run(sys.executable, EXAMPLES / "demo.py", env=environment(device))
    assert ("in NumPy" in output) == (device == "cpu")
    assert re.search(r"chunked prefill +64 +37 .*take \d+ and \d+ microseconds", output, re.DOTALL)
    assert "The step matches" in output


def plant_wrong_mask(monkeypatch):
    monkeypatch.setattr(cuops, "AttnMaskQ", functools.partial(cuops.AttnMaskQ, window=90))


@pytest.mark.parametrize("plant", [plant_wrong_pairing, plant_missing_causal_rule, plant_wrong_mask])
def test_demo_notices_a_wrong_result(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(SystemExit, match="differs"):
        load("demo").main()


def test_make_demo_in_a_given_environment_installs_nothing(tmp_path):
    for name in ("Makefile", "examples", "cuops", "kernels_cu"):
        (tmp_path / name).symlink_to(ROOT / name)
    env = {name: value for name, value in environment("cpu").items() if name != "MAKEFLAGS"}
    env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
    assert "The step matches" in run("make", "-C", tmp_path, "demo", f"PYTHON={sys.executable}", env=env)
    assert not (tmp_path / ".venv").exists()


# The output projection


def check_errors(rows, token_counts):
    """bfloat16 has 8 bits of precision and e4m3 has 4. An error far below that would not have been measured."""
    assert [(int(tokens), name) for tokens, name, _ in rows] == [
        (tokens, name) for tokens in token_counts for name in ("bfloat16", "FP8")
    ]
    for _, name, error in rows:
        expected = 2e-3 if name == "bfloat16" else 2.5e-2
        assert expected / 2 < float(error) < expected * 2


def test_output_projection(device):
    if device == "cuda" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    output = run(sys.executable, EXAMPLES / "output_projection.py", env=environment(device))
    check_errors(re.findall(r"(\d+) +(bfloat16|FP8) +(\S+)", output), (8, 64) if device == "cpu" else (64, 16384))


def test_output_projection_through_torch_on_the_host(one_thread, tmp_path):
    example, path = load("output_projection"), tmp_path / "random.safetensors"
    example.write_random(path, 256, 512)
    library = example.Torch("cpu", "the CPU")
    library.token_counts, library.repeats = (64, 200), 1
    check_errors([row[:3] for row in example.compare(library, *example.read_wo_a(path), 2)], (64, 200))


def test_output_projection_writes_what_safetensors_reads(tmp_path):
    safetensors = pytest.importorskip("safetensors")
    example, path = load("output_projection"), tmp_path / "random.safetensors"
    example.write_random(path, 256, 512)
    stored = dict(safetensors.deserialize(path.read_bytes()))
    for name, dtype, array in zip(("weight", "scale"), ("F8_E4M3", "F8_E8M0"), example.read_wo_a(path), strict=True):
        tensor = stored[f"layers.0.attn.wo_a.{name}"]
        assert (tensor["dtype"], tensor["shape"], bytes(tensor["data"])) == (dtype, list(array.shape), array.tobytes())


def test_output_projection_reads_what_safetensors_writes(tmp_path):
    torch, safetensors = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    weight, scale = torch.randn(256, 512).to(torch.float8_e4m3fn), torch.rand(2, 4)
    tensors = {"embed.weight": torch.ones(3), "l.7.wo_a.weight": weight, "l.7.wo_a.weight_scale_inv": scale}
    safetensors.save_file(tensors, tmp_path / "shard.safetensors", metadata={"format": "pt"})
    read_weight, read_scale = load("output_projection").read_wo_a(tmp_path / "shard.safetensors")
    np.testing.assert_array_equal(read_weight.view(FP8).astype(np.float32), weight.float().numpy())
    np.testing.assert_array_equal(read_scale, scale.numpy())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not a safetensors file"),
        ((2).to_bytes(8, "little") + b"{}", "no wo_a.weight"),
    ],
)
def test_output_projection_names_what_is_wrong_with_a_file(content, message, tmp_path):
    path = tmp_path / "shard.safetensors"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        load("output_projection").main([str(path)])


# Whole models


@pytest.fixture(scope="module")
def pretrained_model(one_thread):
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED)
    except OSError as error:
        pytest.skip(f"{PRETRAINED} cannot be downloaded ({error})")
    return PRETRAINED


@pytest.mark.parametrize("name", MODEL_EXAMPLES)
def test_random_model_generates_the_same_tokens(name, torch_device, random_model, monkeypatch, capsys):
    if torch_device == "cpu":
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    load(name).main(["--model", random_model, "--new-tokens", "8", *MODEL_EXAMPLES[name]])
    output = capsys.readouterr().out
    assert re.search(rf"The same .*tokens.*, on {torch_device}\.", output)
    assert re.search(r"[1-9]\d* tokens per second|Tokens per second: [1-9]\d* here, and [1-9]", output)


def plant_wrong_patch(monkeypatch):
    monkeypatch.setattr(cuops, "patch", lambda model: model.model.norm.weight.data.neg_())


@pytest.mark.parametrize(
    ("name", "plant"),
    [
        ("patch_model", plant_wrong_patch),
        ("continuous_batching", plant_wrong_pairing),
        ("continuous_batching", plant_missing_causal_rule),
    ],
)
def test_model_examples_notice_a_wrong_result(name, plant, random_model, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(SystemExit, match="tokens differ"):
        load(name).main(["--model", random_model, "--new-tokens", "8", *MODEL_EXAMPLES[name]])


def test_continuous_batching_samples_by_each_requests_own_seed(random_model):
    example = load("continuous_batching")
    engine = example.Engine(example.AutoModelForCausalLM.from_pretrained(random_model), 4, 48)
    prompt = list(range(30))
    requests = {0: (prompt, 0, 1), 1: (prompt, 1.5, 1), 3: (prompt, 1.5, 2), 4: (prompt, 1.5, 1)}
    (greedy, first, other_seed, later), _ = example.serve(engine, requests, 8, -1)
    assert first == later
    assert len({tuple(greedy), tuple(first), tuple(other_seed)}) == 3


def test_patch_of_a_pretrained_model(pretrained_model, capsys):
    prompt = "What is the capital of France?"
    load("patch_model").main(["--model", pretrained_model, "--prompt", prompt, "--dtype", "float32"])
    output = capsys.readouterr().out
    assert "replaced 30 attention, 30 rotary, 61 norm, 30 activation" in output
    assert re.search(r"with cuops:\n.*Paris.*\n\(\d+ tokens per second\)\n+The same \d+ tokens", output)
    assert "1 generate." in output and "fell back" not in output


def test_continuous_batching_of_a_pretrained_model(pretrained_model, capsys):
    load("continuous_batching").main(["--model", pretrained_model, "--new-tokens", "10"])
    output = capsys.readouterr().out
    assert "joins 2 decoding" in output
    assert "Paris" in output
    assert re.search(r"The same \d+ tokens", output)


def test_finetune_of_a_random_model(torch_device, random_model, monkeypatch, capsys):
    if torch_device == "cpu":
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    load("finetune").main(["--model", random_model, "--steps", "3", "--tokens", "300"])
    output = capsys.readouterr().out
    assert re.search(rf"(?s)with cuops, [1-9]\d* tokens per second.*The same losses.*on {torch_device}\.", output)
    assert "ran in cuops: 6 attention" in output
    assert "fell back" not in output


def test_finetune_notices_a_wrong_result(random_model, monkeypatch):
    plant_wrong_patch(monkeypatch)
    monkeypatch.setattr(cuops, "report", repr)
    with pytest.raises(SystemExit, match="losses differ"):
        load("finetune").main(["--model", random_model, "--steps", "1"])


@pytest.mark.variant
def test_loss_of_a_pretrained_model_follows_the_unpatched_models(pretrained_model, capsys):
    load("finetune").main(["--model", pretrained_model, "--steps", "3", "--tokens", "48"])
    output = capsys.readouterr().out
    first, *_, last = map(float, re.search(r"with cuops.*Loss: (.*)", output)[1].split())
    assert last < first - 0.2
    assert "ran in cuops: 90 attention, 90 rotary, 183 norm, 90 activation" in output


# Context parallelism


def torchrun(ranks, device, cache):
    with contextlib.closing(socket.create_server(("127.0.0.1", 0))) as server:
        port = server.getsockname()[1]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return run(
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", f"--master-port={port}", EXAMPLES / "context_parallel.py"),
        env=environment(device, GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, CUPY_CACHE_DIR=str(cache)),
    )


def test_context_parallel_ranks_share_an_empty_kernel_cache(torch_device, tmp_path):
    import torch

    backend = "nccl" if torch_device == "cuda" and torch.cuda.device_count() >= 3 else "gloo"
    output = torchrun(3, torch_device, tmp_path / "cache")
    assert re.search(f"3 ranks on {torch_device} with {backend} match .*d_query.*d_key.*d_value", output)
    assert any((tmp_path / "cache").glob("*")) == (torch_device == "cuda")


@pytest.mark.gpu
def test_context_parallel_with_nccl(tmp_path):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    ranks = min(torch.cuda.device_count(), 2)
    assert f"{ranks} ranks on cuda with nccl match" in torchrun(ranks, "cuda", tmp_path)


# The notebook


def code_cells():
    cells = json.loads((EXAMPLES / "tour.ipynb").read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


def check_tour(output, on_gpu):
    assert ("in NumPy" in output) != on_gpu
    assert "RopeSpec(head_size=128, rotary_dim=128, is_neox=True)" in output
    assert "FusedRotary(head_size=128, is_neox=True" in output
    assert re.search(r"Plan\(kernel='rotary\w*', grid=\(\d+, \d+, 1\), block=\(\d+, 1, 1\)\)", output)
    assert "constexpr int HEAD_SIZE = 128;" in output
    assert "__global__" in output
    assert "GB/s" in output
    if importlib.util.find_spec("torch") and importlib.util.find_spec("transformers"):
        assert "replaced 8 attention, 8 rotary, 17 norm, 8 activation" in output
        assert float(re.search(r"The logits differ by (\S+)", output)[1]) < 2e-2
        first, *_, last = map(float, re.search(r"Loss: (.*)", output)[1].split())
        assert last < first - 0.2
        assert "2 generate" in output and "fell back" not in output


def test_notebook_is_stored_without_outputs():
    assert {(len(cell["outputs"]), cell["execution_count"]) for cell in code_cells()} == {(0, None)}


def test_notebook_cells_run_as_a_script(device):
    pytest.importorskip("matplotlib")
    if device == "cpu" and gpu_problem() and all(map(importlib.util.find_spec, ("nbclient", "ipykernel"))):
        pytest.skip("the next test runs the same cells on the CPU")
    script = "\n".join("".join(cell["source"]) for cell in code_cells())
    check_tour(run(sys.executable, "-c", script, env=environment(device, MPLBACKEND="agg")), device == "cuda")


def test_notebook_runs_in_jupyter(tmp_path, monkeypatch):
    nbclient, nbformat, *_ = map(pytest.importorskip, ("nbclient", "nbformat", "ipykernel", "matplotlib"))
    notebook = nbformat.read(EXAMPLES / "tour.ipynb", as_version=4)
    nbformat.validate(notebook)
    device = "cpu" if gpu_problem() else "cuda"
    # An empty Jupyter folder, so that the kernel is this interpreter and not one that the user has registered.
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))
    env = environment(device, MPLBACKEND="module://matplotlib_inline.backend_inline", IPYTHONDIR=str(tmp_path))
    nbclient.NotebookClient(notebook, timeout=180).execute(env=env)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    check_tour("".join(output.text for output in outputs if output.get("name") == "stdout"), device == "cuda")
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
