"""CUDA kernels for the steps around attention in LLM inference.

Every op is a class whose constructor takes what a model fixes. Calling it runs a kernel on GPU arrays (CuPy, PyTorch
or DLPack), and the same maths in NumPy on arrays in host memory.
"""

from cuops import compat
from cuops._ops.block_quant import BlockQuant
from cuops._ops.cache_append import CacheAppend
from cuops._ops.einsum import Fp8Einsum
from cuops._ops.inverse_rope_quant import InverseRopeQuant
from cuops._ops.mask import AttnMaskQ
from cuops._ops.mask_dense import mask_to_dense
from cuops._ops.mask_flex import mask_to_flex
from cuops._ops.merge import MergePrefillDecode
from cuops._ops.merge_states import MergeStates
from cuops._ops.projection import OutputProjection
from cuops._ops.rotary import FusedRotary
from cuops._ops.rotary_append import RotaryAppend
from cuops._rope_spec import RopeSpec
from cuops._runtime.device import set_pdl, synchronize
from cuops._runtime.faults import check_faults

__version__ = "0.1.0"

__all__ = [
    "AttnMaskQ",
    "BlockQuant",
    "CacheAppend",
    "Fp8Einsum",
    "FusedRotary",
    "InverseRopeQuant",
    "MergePrefillDecode",
    "MergeStates",
    "OutputProjection",
    "RopeSpec",
    "RotaryAppend",
    "check_faults",
    "compat",
    "mask_to_dense",
    "mask_to_flex",
    "set_pdl",
    "synchronize",
]
