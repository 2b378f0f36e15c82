"""`attn_implementation="cuops"` against eager attention, for each kind of mask."""

import contextlib
import warnings

import pytest
from backends import Torch
from small_models import (
    LAYERS,
    STEPS,
    assert_close,
    batch,
    build,
    counting_ops,
    prefill_and_decode,
    torch,
    transformers,
)

pytest.importorskip("cuops.transformers")

from transformers import masking_utils

import cuops
from cuops._integrations.transformers.named import attend, make_mask
from cuops._integrations.transformers.offsets import arguments_that_check
from cuops._ops.layer.head_major import HeadMajorAttention


def pair(family, device="cpu", **changes):
    """Tensor cores take 16 bits."""
    dtype = torch.float32 if device == "cpu" else torch.float16
    return [build(family, attention, **changes).to(device, dtype) for attention in ("cuops", "eager")]


def tolerance(device):
    return 1e-4 if device == "cpu" else 2e-2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [None, "left", "right", "holes"])
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])  # windows and full layers, with softcap and with sinks
def test_padding_and_caches(family, padding, cache, model_device):
    models = pair(family, model_device, **{"num_experts_per_tok": 4} if family == "gpt_oss" else {})
    with counting_ops() as counts:
        assert_close(*[prefill_and_decode(model, padding, cache) for model in models], tolerance(model_device))
    assert counts == {"HeadMajorAttention": STEPS * LAYERS}


@torch.no_grad()
def test_packed_sequences(model_device):
    (model, eager), (tokens, _) = pair("gemma2", model_device), batch(device=model_device)
    positions = torch.tensor([[0, 1, 0, 1, 2, 3, 4, 5, 0], [*range(9)], [4, 5, 6, 0, 0, 1, 2, 3, 4]]).to(model_device)
    with counting_ops() as counts:
        packed = model(tokens, position_ids=positions, use_cache=False).logits
    assert counts == {"HeadMajorAttention": LAYERS}
    assert_close(packed, eager(tokens, position_ids=positions, use_cache=False).logits, tolerance(model_device))
    assert_close(packed[:1, 2:8], eager(tokens[:1, 2:8]).logits, tolerance(model_device))


def offsets(*lengths, device="cpu"):
    return torch.tensor([0, *lengths], device=device).cumsum(0).int()


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "gemma2", "llama4_text"])  # with a window, and with chunks
@pytest.mark.parametrize("has_mask", [False, True])
def test_packing_offsets(family, has_mask, model_device):
    model, eager = pair(family, model_device, **{"num_experts_per_tok": 2} if family == "llama4_text" else {})
    tokens = batch(length=11, device=model_device)[0][:2]
    texts = tokens[:1, :4], tokens[:1, 4:], tokens[1:, :9], tokens[1:, 9:]
    lengths = [text.shape[1] for text in texts]
    options = {
        "position_ids": torch.cat([torch.arange(length) for length in lengths]).view(2, 11).to(model_device),
        "attention_mask": torch.ones_like(tokens) if has_mask else None,
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), offsets(*lengths, device=model_device)),
    }
    alone = torch.cat([eager(text).logits for text in texts], 1).view(2, 11, -1)
    with counting_ops() as counts:
        assert_close(model(tokens, **options).logits, alone, tolerance(model_device))
    assert counts["HeadMajorAttention"] == LAYERS
    with torch.enable_grad():  # which falls back
        assert_close(model(tokens, **options).logits, alone, tolerance(model_device))


@torch.no_grad()
def test_packing_offsets_with_fewer_queries_than_keys():
    (query, key), value = torch.zeros(2, 1, 1, 7, 8), torch.arange(7.0)[:, None].expand(1, 1, 7, 8).contiguous()
    options = {"cu_seq_lens_q": offsets(1, 2), "cu_seq_lens_k": offsets(3, 3)}
    result, _ = attend(torch.nn.Module(), query[:, :, :3], key, value, None, **options)
    assert_close(result[0, :, 0, 0], torch.tensor([1, 3.5, 4]))  # the means of keys 0 to 2, 3 to 4, and 3 to 5


@torch.no_grad()
def test_padded_batch_ignores_packing_offsets():
    (model, eager), (tokens, kept) = pair("llama"), batch("right")
    result = model(tokens, attention_mask=kept, cu_seq_lens_q=offsets(9, 6, 2), cu_seq_lens_k=offsets(9, 6, 2))
    assert_close(result.logits, eager(tokens, attention_mask=kept).logits)


def test_wrong_packing_offsets():
    model, (tokens, _) = build("llama", "cuops"), batch()
    with pytest.raises(TypeError, match="cu_seq_lens_q needs to be a tensor"):
        model(tokens, cu_seq_lens_q=[0, 27])
    with pytest.raises(ValueError, match=r"cu_seq_lens_k has shape \[3\]"):
        model(tokens, cu_seq_lens_q=offsets(27), cu_seq_lens_k=offsets(9, 18))


BAD_OFFSETS = [[0, 4, 12], [0, 7, 4], [-3, 4, 11]]
"""For 11 tokens."""


@torch.no_grad()
@pytest.mark.parametrize("bad", BAD_OFFSETS, ids=str)
@pytest.mark.parametrize("name", ["cu_seq_lens_q", "cu_seq_lens_k"])
def test_bad_packing_offsets(name, bad, model_device):
    model, tokens = pair("llama", model_device)[0], batch(length=11, device=model_device)[0][:1]
    good = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), offsets(4, 7, device=model_device))
    with pytest.raises(IndexError, match=name if model_device == "cpu" else "cu_seqlens"):
        model(tokens, **good | {name: torch.tensor(bad, device=model_device)})
        cuops.synchronize()


@pytest.mark.parametrize("values", [*BAD_OFFSETS, [0, 4, 11], [0, 4, 9]], ids=str)
def test_kernels_report_bad_packing_offsets(backend, values):
    *arrays, keys = arguments_that_check(torch.tensor(values, dtype=torch.int32), 11)
    with pytest.raises(IndexError) if values in BAD_OFFSETS else contextlib.nullcontext():
        cuops.AttnMaskQ()(*[backend.put(array.numpy()) for array in arrays], keys)
        cuops.synchronize()


@torch.no_grad()
@pytest.mark.parametrize("padding", [None, "right"])
def test_layers_that_are_not_causal(padding):
    models = [build("gemma", attention, use_bidirectional_attention=True) for attention in ("cuops", "sdpa")]
    tokens, kept = batch(padding)
    assert_close(*[model(tokens, attention_mask=kept).logits for model in models])


@torch.no_grad()
def test_flag_of_a_model_without_sdpa_is_ignored():
    """This decoder's layers have `is_causal=False`."""
    sizes = {"d_model": 64, "decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 32, "vocab_size": 64}
    models = [build(None, name, config=transformers.BigBirdPegasusConfig(**sizes)) for name in ("cuops", "eager")]
    assert_close(*[model(batch()[0]).logits for model in models])


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"num_beams": 2}])
def test_generate(options):
    tokens, kept = batch("left")
    options = {"attention_mask": kept, "max_new_tokens": 6, "do_sample": False, **options}
    with counting_ops() as counts:
        assert torch.equal(*[model.generate(tokens, **options) for model in pair("mistral")])
    assert counts == {"HeadMajorAttention": 6 * LAYERS}


# What falls back


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_mask_of_the_caller(family):
    mask = torch.randn(3, 1, 9, 9)
    with counting_ops() as counts:
        assert_close(*[model(batch()[0], attention_mask=mask).logits for model in pair(family)])
    assert not counts


@torch.no_grad()
@pytest.mark.parametrize("edit", [lambda mask: mask[..., 1].fill_(-1e9), lambda mask: mask.add_(torch.arange(9))])
def test_mask_that_the_model_edits_in_place(edit):
    models = pair("llama")
    for model in models:
        model.model.layers[1].register_forward_pre_hook(
            lambda layer, arguments, options: (edit(options["attention_mask"]), None)[1], with_kwargs=True
        )
    with counting_ops() as counts:
        assert_close(*[model(batch()[0]).logits for model in models])
    assert counts == {"HeadMajorAttention": 1}


@torch.no_grad()
def test_model_with_attention_of_its_own_still_gets_its_mask():
    assert_close(*[model(batch()[0]).logits for model in pair("bloom")])


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "stablelm"])  # the second does not pass the option on
def test_attention_weights(family):
    ours, eager = (model(batch()[0], output_attentions=True).attentions for model in pair(family))
    assert_close(torch.stack(ours), torch.stack(eager))


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss"])
def test_gradients(family):
    models, (tokens, kept) = pair(family), batch("left")
    for model in models:
        model(tokens, attention_mask=kept).logits[kept.bool()].square().mean().backward()
    assert_close(*[model.model.layers[0].self_attn.q_proj.weight.grad for model in models])


def test_option_that_a_model_leaves_to_the_kernel_is_refused():
    class Sparse(torch.nn.Module):
        def forward(self):
            return self.config._attn_implementation in ("eager", "sdpa")

    heads = torch.zeros(1, 1, 1, 8)
    with pytest.raises(NotImplementedError, match="the option indices"):
        attend(Sparse(), heads, heads, heads, None, indices=torch.zeros(1))


# Masks, and the kernels that take them

DOCUMENTS = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1, 2]] * 3)
FUNCTIONS = {
    "causal": masking_utils.causal_mask_function,
    "window": masking_utils.sliding_window_causal_mask_function(3),
    "everything": masking_utils.bidirectional_mask_function,
    "two-sided window": masking_utils.sliding_window_bidirectional_mask_function(2),
    "chunks": masking_utils.chunked_causal_mask_function(4, torch.tensor([0, 1, 2])),
    "blocks": masking_utils.or_masks(masking_utils.causal_mask_function, masking_utils.blockwise_overlay(DOCUMENTS)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_mask_reads_as_eager_attentions(name):
    for padding in (None, "left", "right", "holes"):
        for queries, keys, first_query, first_key in ((9, 9, 0, 0), (1, 4, 8, 5), (2, 9, torch.tensor(4), 0)):
            kept = padding and batch(padding)[1][:, : first_query + queries].bool()
            sizes = {"batch_size": 3, "q_length": queries, "kv_length": keys}
            arguments = {**sizes, "q_offset": first_query, "kv_offset": first_key, "attention_mask": kept}
            mask = make_mask(**arguments, mask_function=FUNCTIONS[name])
            assert (type(mask) is torch.Tensor) == (name == "blocks")
            assert torch.equal(mask, masking_utils.eager_mask(**arguments, mask_function=FUNCTIONS[name]))


@pytest.mark.parametrize(("padding", "queries"), [("left", 1), ("left", 30), ("holes", 30)])
def test_kernels_take_what_a_mask_holds(backend, padding, queries):
    """A window over a static cache."""
    kept = batch(padding, 40)[1].bool()
    sizes = {"batch_size": 3, "q_length": queries, "kv_length": 48, "q_offset": 40 - queries}
    function = masking_utils.sliding_window_causal_mask_function(20)
    seen = make_mask(**sizes, mask_function=function, attention_mask=kept).contents.visibility
    mask = masking_utils.sdpa_mask(**sizes, mask_function=function, attention_mask=kept, allow_is_causal_skip=False)
    assert_kernels_agree(backend, seen, mask)


def assert_kernels_agree(backend, seen, mask):
    """With values of another head size than the keys."""
    (_, queries, keys), generator = seen.shape, torch.Generator().manual_seed(0)
    shapes = (4, queries, 24), (2, keys, 24), (2, keys, 16)
    heads = [torch.randn(3, *shape, generator=generator).half() for shape in shapes]
    arrays = [
        each if each is None else backend.put(each.contiguous().numpy())
        for each in (seen.lengths, seen.left_pads, seen.ranges)
    ]
    op = HeadMajorAttention(causal=False, window=seen.window)
    result = backend.get(backend.run(op, *[backend.put(each.numpy()) for each in heads], *arrays, None))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *[each.float() for each in heads], mask, enable_gqa=True
    )
    assert_close(torch.from_numpy(result).float(), expected.transpose(1, 2), 2e-3)


@pytest.mark.parametrize("kind", ["chunks", "a step in a chunk", "offsets"])
def test_kernels_take_chunks_and_offsets(backend, kind):
    kept, queries = batch("left", 40)[1].bool(), 1 if kind == "a step in a chunk" else 40
    sizes = {"batch_size": 3, "q_length": queries, "kv_length": 40, "q_offset": 40 - queries}
    if kind == "offsets":
        texts = torch.arange(6).repeat_interleave(lengths := torch.tensor([3, 37, 40, 0, 19, 21])).view(3, 1, 40)
        seen = make_mask(**sizes).contents.pattern.packed(*[offsets(*lengths.tolist())] * 2)
        mask = (texts[..., None] == texts[:, :, None]).tril()
    else:
        function = masking_utils.chunked_causal_mask_function(16, (~kept).sum(1))
        arguments = {**sizes, "mask_function": function, "attention_mask": kept, "allow_is_causal_skip": False}
        seen, mask = make_mask(**arguments).contents.visibility, masking_utils.sdpa_mask(**arguments)
    assert_kernels_agree(backend, seen, mask)


@torch.no_grad()
def test_long_window_builds_no_dense_mask():
    mask = make_mask(batch_size=2, q_length=2**20, kv_length=2**20, mask_function=FUNCTIONS["window"])
    assert mask.contiguous().to(mask.device).shape == (2, 1, 2**20, 2**20)


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.parametrize(("padding", "attention"), [("left", "sdpa"), ("holes", "eager")])
def test_a_step_waits_once_and_can_be_captured(padding, attention):
    if problem := (backend := Torch()).problem():
        pytest.skip(problem)
    model, (tokens, kept) = build("llama", attention).cuda().half(), batch(padding, device="cuda")
    cuops.patch(model)
    expected = model(tokens, attention_mask=kept, use_cache=False).logits
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            model(tokens, attention_mask=kept, use_cache=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(each.message) for each in waits) == 1

    with backend.side_stream():
        logits, replay = backend.capture(lambda: model(tokens, attention_mask=kept, use_cache=False).logits)
    replay()
    assert_close(logits[kept.bool()], expected[kept.bool()], 1e-2)
