"""Importing this registers the PyTorch operator of every op, which a saved `torch.export` program needs to load.

Nothing else needs it: `torch.compile` and `torch.export` register them by themselves.
"""

from cuops._core.torch_gate import pytorch as _pytorch

_pytorch()
