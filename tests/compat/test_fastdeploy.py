"""The calls that FastDeploy makes: its lengths, offsets and positions are buffers for the largest batch."""

import numpy as np
import pytest
from backends import assert_same_bits
from samples import NEOX, X, rope_table

from cuops.compat import fastdeploy

FOUR_COLUMNS = [[2, 3, 0, 0], [2, 3, 0, 0], [2, 3, 0, 1], [3, 3, 0, 2], [3, 3, 0, 2]]
IDLE_SLOTS = ([3, 0, 0, 0], [0, 9, 4, 0], [3, 1, 1], [0, 3, 4, 5])


def test_mask_has_the_sequences_of_the_keys(backend):
    cu_q, cu_k = backend.put(np.int32([0, 2, 3, 0, 0])), backend.put(np.int32([0, 3, 5]))

    def rows(function, *arguments, **options):
        return backend.get(backend.run(function, *arguments, **options))[0, 0].tolist()

    assert rows(fastdeploy.get_attn_mask_q, cu_q[:, None], cu_k, None, 5, columns=4) == FOUR_COLUMNS
    options = {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "attn_mask_kv": [0, 1, 0, 3, 0, 2, 0, 0], "kv_token_num": 5}
    assert (
        rows(fastdeploy.get_attn_mask_q, **options, columns=4)
        == [[2, 3, 0, first] for first in (0, 1, 1)] + FOUR_COLUMNS[3:]
    )
    assert backend.get(backend.run(fastdeploy.get_attn_mask_q, cu_q, cu_k)).shape == (1, 1, 0, 2)


def test_mask_of_paddle_tensors_is_one_of_two_columns():
    paddle = pytest.importorskip("paddle")
    cu_q, cu_k = (paddle.to_tensor(offsets, "int32", paddle.CPUPlace()) for offsets in ([0, 2, 3, 0, 0], [0, 3, 5]))
    mask = fastdeploy.get_attn_mask_q(cu_q, cu_k, kv_token_num=5)
    assert (type(mask), mask.dtype) == (paddle.Tensor, paddle.int32)
    assert mask.tolist() == [[[row[::3] for row in FOUR_COLUMNS]]]


@pytest.mark.parametrize("shapes", [((5, 1024), (5, 8, 128)), ((5, 2, 512), (5, 1, 2, 512))], ids=["heads", "latent"])
def test_merge_with_idle_slots(backend, shapes):
    prefill, decode = np.random.default_rng(0).normal(size=(2, 5, 1024)).astype(np.float16)
    target, source = backend.put(prefill.reshape(shapes[0])), backend.put(decode.reshape(shapes[1]))
    vectors = [backend.put(np.int32(values)[:, None]) for values in IDLE_SLOTS]
    backend.run(fastdeploy.merge_prefill_decode_output, target, source, *vectors, 8, 128, 1)
    assert_same_bits(backend.get(target).reshape(5, 1024), np.vstack([prefill[:3], decode[3:]]))


def test_rotary_with_more_positions_than_tokens(backend):
    query, key = backend.put(np.float32([X + X] * 5)), backend.put(-np.float32([X] * 5))
    positions, table = backend.put(np.int32([1, 0, 0, 1, 1, -7, 99, 0])), backend.put(rope_table(2, 4))
    backend.run(fastdeploy.fused_rotary_position_encoding, query, key, positions, table, 4, True)
    expected = np.float32([NEOX, X, X, NEOX, NEOX])
    np.testing.assert_allclose(backend.get(query), np.tile(expected, 2), atol=1e-6)
    np.testing.assert_allclose(backend.get(key), -expected, atol=1e-6)


def merge(source=None, vectors=IDLE_SLOTS):
    source = np.ones((5, 8)) if source is None else source
    return lambda target: fastdeploy.merge_prefill_decode_output(target, source, *vectors, 4, 2, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: fastdeploy.get_attn_mask_q([0, 1], [0, 1, 2]), r"^cu_seqlens_q has shape \[2\].* at least 3"),
        (lambda _: fastdeploy.get_attn_mask_q([0], []), r"^cu_seqlens_k has shape \[0\]"),
        (lambda _: fastdeploy.get_attn_mask_q([0], [0], columns=3), "^columns is 3"),
        (merge(vectors=([3, 0], *IDLE_SLOTS[1:])), r"^seq_lens_encoder has shape \[2\].* at least 3"),
        (merge(vectors=(*IDLE_SLOTS[:3], [0, 3])), r"^cu_seq_q has shape \[2\].* at least 3"),
        (merge(np.ones((5, 2, 5))), r"^decoder_res has shape \[5, 2, 5\].* 8 elements"),
        (merge(np.ones((5, 2, 5))[..., :4]), "^decoder_res has strides .* each row contiguous"),
        (
            lambda query: fastdeploy.fused_rotary_position_encoding(query, None, [1] * 4, np.eye(2), 2, True),
            r"^position_ids has shape \[4\].* at least 5",
        ),
    ],
)
def test_bad_arguments(call, message):
    target = np.full((5, 8), 7.0)
    with pytest.raises(ValueError, match=message):
        call(target)
    assert (target == 7).all()
