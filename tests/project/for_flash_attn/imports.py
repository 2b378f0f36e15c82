"""What programs import from flash-attn without PyTorch, here and in a spawned worker."""

import importlib.util
import multiprocessing
import sys
from importlib import metadata

import numpy as np


def attend(values):
    assert "flash_attn" not in sys.modules
    assert importlib.util.find_spec("flash_attn.ops.triton.rotary")
    assert importlib.util.find_spec("flash_attn.no_such_module") is None
    import flash_attn
    import flash_attn.layers.rotary as rotary
    from flash_attn.ops.triton.rotary import apply_rotary

    import cuops

    assert flash_attn is cuops.compat.flash_attn and rotary is flash_attn.layers.rotary
    assert apply_rotary is rotary.apply_rotary
    for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
        assert sys.modules[name] is sys.modules[f"cuops.compat.{name}"]
        assert sys.modules[name].__spec__.name == f"cuops.compat.{name}"
    assert (flash_attn.__version__, metadata.version("flash_attn")) == ("2.8.3", "2.8.3+cuops")
    assert not {"torch", "cupy"} & set(sys.modules)
    return flash_attn.flash_attn_func(0 * values, values, values, causal=True)[0, :, 0, 0].tolist()


if __name__ == "__main__":
    values = np.tile(np.float16([2, 4, 9]).reshape(1, 3, 1, 1), 16)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(attend, (values,)) == attend(values) == [2, 3, 5]  # the means so far
    print("passed")
