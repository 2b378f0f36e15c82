"""Describes the two main loops over a latent cache. It is the host's side of latent/problem.cuh."""

from __future__ import annotations

import operator

from cuops._arrays import Layout
from cuops._ops.attention.latent.cache import LatentCache
from cuops._ops.attention.loop import Costs, Loop
from cuops._ops.attention.problem import KeyList, Problem
from cuops._ops.attention.shapes import Shape, Sizes
from cuops._ops.cache.reference import BAD_SCALES
from cuops._ops.fp8.static_scale import static_scale_fields
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Constants, Gpu, ceil_div

_COSTS = Costs(short_keys=128, least_keys=16, join_steps=3)
_PARTIAL_KEYS = 7
"""Writing and joining one row of a partial takes about as long as attending to this many keys."""


def latent_sizes(problem: Problem, wgmma: bool) -> Sizes:
    cache, value_size, listed = problem.key, operator.index(problem.out.shape[3]), problem.listed is not None
    itemsize, one_query = 1 if cache.codes else 2, listed or problem.batch.has_one_query_each
    wgmma = wgmma and value_size % 128 == 0
    return Sizes(cache.head_size, value_size, itemsize, itemsize, one_query, wgmma, latent=True, listed=listed)


def _with_head_groups(problem: Problem, rows: int) -> Problem:
    heads = operator.index(problem.query.shape[2])
    fewest = ceil_div(heads, rows)
    groups = next(count for count in range(fewest, heads + 1) if heads % count == 0)
    # In dense attention, heads that do not divide evenly into groups can stay one group of several work tiles.
    return problem._replace(head_groups=groups if problem.listed or groups == fewest else 1)


def latent_loop(gpu: Gpu, problem: Problem, sizes: Sizes, shape: Shape) -> Loop:
    problem = _with_head_groups(problem, shape.rows)
    cache, batch, extra = problem.key, problem.batch, problem.extra
    main = problem.listed or KeyList(cache, batch.table.broadcast(1), batch.bad_page)
    caches = [cache, extra.cache] if extra else [cache]
    constants: Constants = {
        **cache.constants(problem.query),
        "LISTED": problem.listed is not None,
        "REPORTS": main.bad_slot is not None,
        "Page": main.slots.dtype,
        "ExtraSlot": (extra or main).slots.dtype,
        "EXTRA_PAGE_SIZE": extra.cache.shape[1] if extra else 1,
        "MAX_LOGITS": problem.max_logits is not None,
        "LOADERS": 128 if shape.on_wgmma else shape.threads,
        "CODE_WIDTH": min(each.first.width for each in caches) if cache.codes else 16,
        # Keys are read more than once if there are several work tiles, or in a sparse prefill, whose cache is not
        # quantised.
        "READ_ONCE": problem.key_heads == 1 and not shape.on_wgmma and not (problem.listed and cache.codes == 0),
        "FUSES_SCALE": False,
    }
    nothing = KeyList(LatentCache(Layout.null("uint8", 3), None, 0), Layout.null(main.slots.dtype, 3), None)
    fields: Fields = {
        "keys": {
            "main": _source(main, cache.capacity if problem.listed else cache.shape[0]),
            "extra": _source(extra or nothing, extra.cache.capacity if extra else 0),
            "scale": static_scale_fields(problem.key_scale, BAD_SCALES[0]),
        },
        "query": {"latent": problem.query, "rotary": problem.rotary_query or problem.query},
        "max_logits": (problem.max_logits or Layout.null("float32", 3)).elements(),
    }
    costs = _COSTS._replace(
        join_steps=6 if shape.on_wgmma else _COSTS.join_steps,  # the wide loop's partials are larger
        partial_steps=_PARTIAL_KEYS * shape.rows // shape.keys,
        partial_rate=48 if cache.codes and not shape.on_wgmma else 24,  # a step on FP8 takes mma twice as long
    )
    rows = problem.group if problem.listed else shape.rows  # a sparse work tile holds one query
    return Loop(problem, shape, rows, sizes.value_size, shape.shared_bytes(sizes), costs, constants, fields)


def _source(listed: KeyList, limit: int) -> Fields:
    """The fields of the `KeySource` struct."""
    return {
        **listed.cache.fields(),
        "indices": listed.slots.elements(),
        "width": listed.slots.shape[2],
        "limit": limit,
        "bad_index": listed.bad_slot or BAD_SCALES[0],  # without a rule, nothing is reported
    }
