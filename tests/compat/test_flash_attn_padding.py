"""FlashAttention's `bert_padding`."""

import numpy as np
import pytest

from cuops.compat.flash_attn import bert_padding


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_there_and_back(library):
    place = pytest.importorskip(library).asarray
    states, mask = place(np.arange(1.0, 7).reshape(2, 3, 1)), place([[0, 1, 1], [1, 0, 0]])
    rows, indices, offsets, longest, used = bert_padding.unpad_input(states, mask)
    assert (rows[:, 0].tolist(), indices.tolist(), offsets.tolist(), longest) == ([2, 3, 4], [1, 2, 3], [0, 2, 3], 2)
    assert {str(array.dtype)[-5:] for array in (offsets, used)} == {"int32"}
    assert bert_padding.pad_input(rows, indices, 2, 3)[..., 0].tolist() == [[0, 2, 3], [4, 0, 0]]
    *_, offsets, _, used = bert_padding.unpad_input(states, mask, place([[0, 0, 0], [0, 1, 0]]))
    assert (offsets.tolist(), used.tolist()) == ([0, 2, 4], [2, 1])
    lengths = place([[1, 2, 0], [2, 0, 0]])
    rows, _, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(states, lengths)
    assert (rows[:, 0].tolist(), offsets.tolist(), longest) == ([1, 2, 3, 4, 5], [0, 1, 3, 5], 2)


def test_gradients(torch_device):
    torch = pytest.importorskip("torch")
    x, indices = torch.ones(3, 1, device=torch_device, requires_grad=True), torch.tensor([2, 0], device=torch_device)
    weights = torch.tensor([[1.0], [2], [4]], device=torch_device)

    def gradient(*results):
        return torch.autograd.grad(results, x, [weights[: len(each)] for each in results])[0][:, 0].tolist()

    assert gradient(bert_padding.IndexFirstAxis.apply(x, indices)) == [2, 0, 1]
    assert gradient(bert_padding.IndexPutFirstAxis.apply(x[:2], indices, 3)) == [4, 1, 0]
    assert gradient(*bert_padding.IndexFirstAxisResidual.apply(x, indices)) == [3, 2, 5]


def test_einops_comes_through_it():
    einops = pytest.importorskip("einops")
    assert (bert_padding.rearrange, bert_padding.repeat) == (einops.rearrange, einops.repeat)
    assert not hasattr(bert_padding, "reduce")
