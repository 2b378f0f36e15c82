"""FlashAttention's `ops`."""
