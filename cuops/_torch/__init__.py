"""What only PyTorch users need: torch.compile, autograd and FlexAttention.

Each module here imports PyTorch, and so is itself imported only by a call that needs it.
"""
