"""FlashAttention's `losses`."""
