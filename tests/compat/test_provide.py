"""`cuops.compat.provide`, each time in a new process."""

import pytest
from backends import run_python


def test_it_gives_the_package_its_modules_and_a_distribution():
    run_python("""
import importlib.util, sys, types, pytest, cuops
from importlib import metadata
sys.modules["flash_attn"] = types.ModuleType("flash_attn")
with pytest.raises(RuntimeError, match="already imported"):
    cuops.compat.provide("flash_attn")
del sys.modules["flash_attn"]
with pytest.raises(ValueError, match="name"):
    cuops.compat.provide("vllm")
for _ in range(2):
    cuops.compat.provide("flash_attn")
import flash_attn.layers.rotary, flash_attn.losses
from flash_attn.flash_attn_interface import flash_attn_func
assert flash_attn is cuops.compat.flash_attn and flash_attn_func is flash_attn.flash_attn_func
assert sys.modules["flash_attn.losses"] is sys.modules["cuops.compat.flash_attn.losses"]
assert importlib.util.find_spec("flash_attn") and importlib.util.find_spec("flash_attn.ops.triton.layer_norm")
with pytest.raises(ModuleNotFoundError, match="'flash_attn.models'"):
    import flash_attn.models.gpt
assert len(metadata.packages_distributions()["flash_attn"]) == 1 and metadata.version("flash_attn")
assert not list(metadata.distributions(path=[]))
assert not {"torch", "cupy"} & set(sys.modules)
""")


def test_flash_attention_3():
    run_python("""
import cuops
from importlib import metadata
cuops.compat.provide("flash_attn_interface")
import flash_attn_interface
assert flash_attn_interface is cuops.compat.flash_attn_3 and metadata.version("flash-attn-3")
""")


def test_a_list_of_distributions_that_transformers_made_earlier():
    """Versions such as 5.5 make it on import, and look flash_attn up in it whenever a model is loaded."""
    run_python("""
import sys, types, cuops
sys.modules["transformers.utils.import_utils"] = types.SimpleNamespace(PACKAGE_DISTRIBUTION_MAPPING=(listed := {}))
cuops.compat.provide("flash_attn")
assert listed == {"flash_attn": ["flash-attn"]}
""")


@pytest.mark.variant
def test_transformers_finds_it():
    pytest.importorskip("transformers")
    run_python("""
import cuops
cuops.compat.provide("flash_attn")
from transformers import LlamaForCausalLM, utils
assert utils.is_flash_attn_greater_or_equal("2.3.3")
""")
