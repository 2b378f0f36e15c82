"""Importing this lets a transformers model take `attn_implementation="cuops"`. `cuops.patch` does not need it."""

from cuops._integrations import transformers as _transformers  # noqa: F401
