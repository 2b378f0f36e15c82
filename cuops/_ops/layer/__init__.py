"""The rest of a layer: its norms and its gated activation."""
