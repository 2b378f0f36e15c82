"""transformers: `cuops.patch`, and the attention implementation "cuops".

patch.py         goes through a model, and classes.py replaces its modules
probing.py       learns what a module computes; settings.py and bindings.py notice when that has changed
plain_gradients.py, formulas.py
                 learn whether an op's gradient may stand for a module's, and give its second derivative
norms.py, activations.py, attention_modules.py, mask_makers.py, losses.py, adapters.py
                 recognise one kind of module each, and say what it then runs
low_rank.py      computes a linear layer with its LoRA adapter
tensors.py       says which calls an op can take, and makes them
checkpoints.py   lets a checkpointed layer be recomputed as it first ran, if the patch has changed since
generation/      the loop of `generate`, whose steps run on the tensors of deferred.py
records.py       counts the calls, for report.py
named.py         the implementation "cuops", which shares attention.py and masks.py with the patch
internals.py     the private names of transformers and PyTorch
"""

import transformers

from cuops._integrations.patching import check_version

check_version(transformers.__version__)

from cuops._integrations.transformers import named  # noqa: E402

transformers.AttentionInterface.register(named.NAME, named.attend)
transformers.AttentionMaskInterface.register(named.NAME, named.make_mask)  # or else models would hand over no mask
