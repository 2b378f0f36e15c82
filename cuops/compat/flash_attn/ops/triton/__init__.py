"""FlashAttention's `ops.triton`. Nothing here uses Triton."""
