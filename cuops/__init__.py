"""CUDA kernels for attention, and the steps around it, in LLM inference and training.

Every op is a class whose constructor takes the settings that are fixed for a model. Calling it runs a kernel on GPU
arrays (CuPy, PyTorch or DLPack), and the same maths in NumPy on arrays in host memory.
"""

from cuops import compat
from cuops._integrations.patching import patch, report, unpatch
from cuops._ops.attention.latent.append import LatentAppend
from cuops._ops.attention.latent.dense import LatentAttention
from cuops._ops.attention.latent.sparse import SparseAttention
from cuops._ops.attention.masked import MaskedAttention
from cuops._ops.attention.packed import Attention
from cuops._ops.attention.paged import PagedAttention
from cuops._ops.attention.slots import paged_slots
from cuops._ops.cache.append import CacheAppend
from cuops._ops.cache.rotary_append import RotaryAppend
from cuops._ops.fp8.block_quant import BlockQuant
from cuops._ops.fp8.einsum import Fp8Einsum
from cuops._ops.fp8.inverse_rope_quant import InverseRopeQuant
from cuops._ops.fp8.projection import OutputProjection
from cuops._ops.indexer.append import IndexAppend
from cuops._ops.indexer.compressor import Compressor
from cuops._ops.indexer.indexer import Indexer
from cuops._ops.indexer.scores import IndexScores
from cuops._ops.indexer.top_k import TopK
from cuops._ops.layer.gated_activation import GatedActivation
from cuops._ops.layer.rms_norm import RmsNorm
from cuops._ops.mask.attn_mask_q import AttnMaskQ
from cuops._ops.mask.dense import mask_to_dense
from cuops._ops.mask.flex import mask_to_flex
from cuops._ops.merge.prefill_decode import MergePrefillDecode
from cuops._ops.merge.states import MergeStates
from cuops._ops.rotary.fused import FusedRotary
from cuops._ops.sampling.sampler import Sampler
from cuops._pickles import _new as _new
from cuops._pickles import settle_names as _settle_names
from cuops._rope_spec import RopeSpec
from cuops._runtime.device import synchronize
from cuops._runtime.faults import check_faults
from cuops._runtime.pdl import set_pdl

__version__ = "0.3.0"

__all__ = [
    "Attention",
    "AttnMaskQ",
    "BlockQuant",
    "CacheAppend",
    "Compressor",
    "Fp8Einsum",
    "FusedRotary",
    "GatedActivation",
    "IndexAppend",
    "IndexScores",
    "Indexer",
    "InverseRopeQuant",
    "LatentAppend",
    "LatentAttention",
    "MaskedAttention",
    "MergePrefillDecode",
    "MergeStates",
    "OutputProjection",
    "PagedAttention",
    "RmsNorm",
    "RopeSpec",
    "RotaryAppend",
    "Sampler",
    "SparseAttention",
    "TopK",
    "check_faults",
    "compat",
    "mask_to_dense",
    "mask_to_flex",
    "paged_slots",
    "patch",
    "report",
    "set_pdl",
    "synchronize",
    "unpatch",
]

_settle_names({name: globals()[name] for name in __all__})
