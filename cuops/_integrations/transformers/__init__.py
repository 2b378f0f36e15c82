"""transformers: the attention implementation "cuops", which importing this registers, and `cuops.patch`."""

from transformers import AttentionInterface, AttentionMaskInterface

from cuops._integrations.transformers.attention import NAME, attend
from cuops._integrations.transformers.masks import make_mask

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)  # without it, models would hand over no mask at all
