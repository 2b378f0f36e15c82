"""`utils.distributed` and the cross-entropy of a split vocabulary on two ranks, with OpenRLHF's imports."""

import torch
from common import on_ranks
from flash_attn.bert_padding import index_first_axis, pad_input, rearrange, unpad_input
from flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from flash_attn.utils import distributed as parallel
from torch.testing import assert_close


def collectives(rank, group):
    inputs, gradients = torch.randn(2, 3, 4).transpose(1, 2), torch.randn(2, 8, 3)
    mine = slice(2 * rank, 2 * rank + 2)
    for function, expected, d_input in (
        (parallel.all_gather, inputs.flatten(0, 1), gradients.sum(0).chunk(2)[rank]),
        (parallel.reduce_scatter, inputs.sum(0)[mine], gradients[:, :2].flatten(0, 1)),
        (parallel.all_reduce, inputs.sum(0), gradients[rank, :4]),
    ):
        own = inputs[rank].clone().requires_grad_()
        result = function(own, group)
        assert_close(result, expected)
        assert_close(torch.autograd.grad(result, own, gradients[rank, : len(result)])[0], d_input)
    gathered, handle = parallel.all_gather_raw(inputs[rank], group, async_op=True)
    handle.wait()
    assert_close(gathered, inputs.flatten(0, 1))


def marked_parameters(rank, group):
    model = torch.nn.ParameterDict()
    for name in "abc" if rank else "cba":
        model[name] = torch.full((2, ord(name) - 96), rank + 1.0)
        model[name].grad = torch.full_like(model[name], rank + ord(name))
        model[name]._shared_params = model[name]._sequence_parallel = name != "b"
    parallel.sync_shared_params(model, group)
    parallel.allreduce_sequence_parallel_grad(model, group)
    assert [model[name].unique().item() for name in "abc"] == [1, rank + 1, 1]
    assert [model[name].grad.unique().item() for name in "abc"] == [195, 98 + rank, 199]


def split_vocabulary(rank, group):
    logits, labels = torch.randn(4, 10, requires_grad=True), torch.tensor([0, 9, -100, 5])
    expected = torch.nn.functional.cross_entropy(logits, labels, reduction="none", label_smoothing=0.1)
    own = logits.detach().chunk(2, 1)[rank].requires_grad_()
    losses, _ = cross_entropy_loss(own, labels, label_smoothing=0.1, process_group=group)
    assert_close(losses, expected)
    (losses.sum() + expected.sum()).backward()
    assert_close(own.grad, logits.grad.chunk(2, 1)[rank])


def gathering_a_packed_batch(rank, group):
    tokens, mask = torch.arange(1.0, 7).view(2, 3, 1), torch.tensor([[0, 1, 1], [1, 1, 0]])
    _, indices, *_ = unpad_input(tokens, mask)
    own = index_first_axis(rearrange(tokens, "b s ... -> (b s) ..."), indices).chunk(2)[rank]
    assert pad_input(parallel.all_gather(own, group), indices, 2, 3)[..., 0].tolist() == [[0, 2, 3], [4, 5, 0]]


def main(rank, ranks):
    torch.manual_seed(0)
    for check in (collectives, marked_parameters, split_vocabulary, gathering_a_packed_batch):
        check(rank, torch.distributed.group.WORLD)


if __name__ == "__main__":
    on_ranks(2, main)
    print("passed")
