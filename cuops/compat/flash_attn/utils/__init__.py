"""FlashAttention's `utils`."""
