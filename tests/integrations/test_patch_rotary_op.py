"""The forms of `RotaryByToken` that Llama 4 and Gemma 4 need, against its first form."""

import numpy as np
import pytest
from backends import assert_same_bits

from cuops._ops.rotary.by_token import RotaryByToken


@pytest.mark.parametrize(("token_major", "has_key"), [(True, True), (True, False), (False, False)])
def test_other_order_of_axes_and_no_key(backend, token_major, has_key):
    rng, order = np.random.default_rng(0), (0, 2, 1, 3) if token_major else (0, 1, 2, 3)
    heads = [rng.standard_normal((2, count, 5, 40)).astype(np.float16) for count in (3, 1)]
    tables = rng.standard_normal((2, 2, 5, 32)).astype(np.float32)
    query, key = (backend.put(np.ascontiguousarray(each.transpose(order))) for each in heads)
    op = RotaryByToken(token_major=token_major)
    results = backend.run(op, query, key if has_key else None, *map(backend.put, tables))
    for result, expected in zip(results, RotaryByToken()(*heads, *tables)[: 1 + has_key], strict=True):
        assert_same_bits(backend.get(result), expected.transpose(order))
