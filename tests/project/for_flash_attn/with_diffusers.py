"""Flux's transformer with attention_backend("flash"), against PyTorch's own attention."""

import sys

import torch
from common import assert_agree, calling
from diffusers import FluxTransformer2DModel, attention_backend

DEVICE = sys.argv[1]
torch.manual_seed(0)
sizes = {"attention_head_dim": 64, "axes_dims_rope": (16, 24, 24), "joint_attention_dim": 32, "in_channels": 16}
model = FluxTransformer2DModel(
    num_layers=1, num_single_layers=1, num_attention_heads=2, pooled_projection_dim=8, **sizes
)
model.to(DEVICE, torch.half)
shapes = {"hidden_states": (2, 36, 16), "encoder_hidden_states": (2, 7, 32), "pooled_projections": (2, 8)}
inputs = {name: torch.randn(shape).to(DEVICE, torch.half) for name, shape in shapes.items()}
inputs |= {name: torch.randint(6, (rows, 3), device=DEVICE) for name, rows in (("img_ids", 36), ("txt_ids", 7))}
inputs["timestep"] = torch.tensor([0.2, 0.7], device=DEVICE)
# These gradients come through attention alone, which the output of an untrained model hardly depends on.
weights = {
    name: each
    for name, each in model.named_parameters()
    if name.endswith(("to_q.weight", "to_k.weight", "to_v.weight"))
}


def results(backend):
    with attention_backend(backend):
        sample = model(**inputs).sample
    return sample, *torch.autograd.grad(sample.float().square().sum(), list(weights.values()))


# Not SDPA's default on Hopper: cuDNN's plans are cached without the strides of d_out, in which the blocks differ.
expected = results("_native_math")
for backend, function in (("flash", "flash_attn_func"), ("flash_varlen", "flash_attn_varlen_func")):
    with calling(function):
        actual = results(backend)
    for name, one, other in zip(("the sample", *weights), actual, expected, strict=True):
        assert_agree(one, other, f"{name} with {backend}")
print("passed")
