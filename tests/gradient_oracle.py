"""Attention's gradients by PyTorch's autograd on a dense mask, and calls in which all that nothing sees is NaN."""

import dataclasses
import functools

import numpy as np
import pytest
from attention_oracle import SEED, gain_of, sees, slopes_for

import cuops
from cuops._ops.layer.head_major import HeadMajorAttention

torch = pytest.importorskip("torch")

TOLERANCES = {"float16": 3e-3, "bfloat16": 2.4e-2, "float32": 2e-5, "float64": 1e-6}
"""Of a row's L2 error, relative to its norm plus the mean norm, or 1 if that is more: terms of that size may cancel."""


def shown_by(flashmask, queries, causal):
    """`[head, query, key]` from `[head, key, column]`."""
    query, columns = np.arange(queries)[:, None], np.moveaxis(flashmask, 2, 0)[:, :, None]
    if len(columns) == (2 if causal else 4):
        return ~((columns[0::2] <= query) & (query < columns[1::2])).any(axis=0)
    return (query < columns[0]) & (query >= columns[1:]).all(axis=0)


@dataclasses.dataclass
class Case:
    lengths: list
    """Each sequence's queries and keys."""
    heads: tuple = (2, 1)
    sizes: tuple = (32, 32)
    dtype: str = "float16"
    form: str = "packed"
    """Or "batch"; or "head major", whose sequences have as many queries, and keys in the middle of their rows."""
    padding: int = 0
    sinks: bool = False
    d_lse: bool = False
    alibi: bool = False
    flashmask: np.ndarray | None = None
    settings: dict = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def op(self):
        kind = cuops.Attention if self.flashmask is None else cuops.MaskedAttention
        return (HeadMajorAttention if self.form == "head major" else kind)(**{"causal": True, **self.settings})

    @functools.cached_property
    def sequences(self):
        """For each, its entry, and the slices of its queries and of its keys."""
        counts = np.array(self.lengths).reshape(-1, 2)
        packed = self.form == "packed"
        starts = np.cumsum(counts, axis=0) - counts if packed else np.zeros_like(counts)
        if self.form == "head major":
            starts[:, 1] = (counts[:, 1].max() - counts[:, 1]) // 2
        pairs = zip(starts, starts + counts, strict=True)
        return [(0 if packed else b, *map(slice, *pair)) for b, pair in enumerate(pairs)]

    @functools.cached_property
    def inputs(self):
        """All finite, and with a batch axis."""
        rng, (heads, key_heads), entries = np.random.default_rng(0), self.heads, self.sequences[-1][0] + 1
        queries, keys = (max(sequence[i].stop for sequence in self.sequences) + self.padding for i in (1, 2))
        shapes = {
            "query": (entries, queries, heads, self.sizes[0]),
            "key": (entries, keys, key_heads, self.sizes[0]),
            "value": (entries, keys, key_heads, self.sizes[1]),
            "sinks": (heads,),
            "d_out": (entries, queries, heads, self.sizes[1]),
        }
        inputs = {name: rng.standard_normal(shape).astype(self.dtype) for name, shape in shapes.items()}
        return inputs | {"d_lse": rng.standard_normal((entries, queries, heads), np.float32) * self.d_lse}

    @property
    def slopes(self):
        return slopes_for(len(self.lengths), self.heads[0])

    def in_reach(self, queries, keys):
        """By their positions."""
        count, mask = keys.stop - keys.start, {"causal": self.op.causal, "window": self.op.window}
        rows = [sees(queries.stop - queries.start, count, i, **mask) for i in range(queries.stop - queries.start)]
        return np.array(rows, bool).reshape(len(rows), count)

    def visible(self, entry, queries, keys):
        """`[head, query, key]`, for one of the `sequences`."""
        visible = np.tile(self.in_reach(queries, keys), (self.heads[0], 1, 1))
        if self.flashmask is not None:
            shown = shown_by(self.flashmask[entry % len(self.flashmask)], visible.shape[1], self.op.causal)
            visible &= shown.repeat(self.heads[0] // len(shown), axis=0)
        return visible

    def by_autograd(self, dtype):
        """The result, the LSE and the gradients, with each operation's result rounded to `dtype`."""
        given = {
            name: torch.tensor(array.astype(np.float64)).to(getattr(torch, dtype))
            for name, array in self.inputs.items()
        }
        query, key, value, sinks = leaves = [
            given[name].requires_grad_() for name in ("query", "key", "value", "sinks")
        ]
        out, lse = torch.zeros_like(given["d_out"]), torch.full_like(given["d_lse"], -torch.inf)
        loss, group = sum(leaf.sum() * 0 for leaf in leaves), self.heads[0] // self.heads[1]
        for number, (b, queries, keys) in enumerate(self.sequences):
            visible = self.visible(b, queries, keys)
            own_key, own_value = (array[b, keys].repeat_interleave(group, 1) for array in (key, value))
            scores = torch.einsum("qhd,khd->hqk", query[b, queries], own_key) * (self.op.scale or self.sizes[0] ** -0.5)
            scores = self.op.softcap * torch.tanh(scores / self.op.softcap) if self.op.softcap else scores
            if self.alibi:
                _, nq, nk = scores.shape
                distance = torch.tensor(abs(nk - nq + np.arange(nq)[:, None] - np.arange(nk)))
                scores = scores - (torch.tensor(self.slopes[number])[:, None, None].double() * distance).to(scores)
            gain = gain_of(self.op, number, *scores.shape)
            has_weights = torch.tensor(visible.any(axis=2) | self.sinks).T
            sink = sinks[:, None].expand(scores.shape[:2]) if self.sinks else torch.where(has_weights.T, -torch.inf, 0)
            scores = torch.cat([scores.masked_fill(~torch.tensor(visible), -torch.inf), sink[..., None].to(scores)], 2)
            weights = scores.softmax(2)[..., :-1] * (1 if gain is None else torch.tensor(gain).to(scores))
            own_out = torch.einsum("hqk,khd->qhd", weights, own_value)
            own_lse = scores.logsumexp(2).T
            loss = loss + (own_out * given["d_out"][b, queries]).sum() + (own_lse * given["d_lse"][b, queries]).sum()
            out[b, queries], lse[b, queries] = own_out.detach(), own_lse.detach().masked_fill(~has_weights, -torch.inf)
        gradients = torch.autograd.grad(loss, leaves)[: 3 + self.sinks]
        return [tensor.double().numpy() for tensor in (out, lse, *gradients)]

    @functools.cached_property
    def exact(self):
        return self.by_autograd("float64")

    @functools.cached_property
    def rounded(self):
        return self.by_autograd(self.dtype)

    def in_form(self, name, array):
        if self.form == "head major" and name in ("query", "key", "value"):
            return array.swapaxes(1, 2)
        return array[0] if self.form == "packed" and name != "sinks" else array

    @functools.cached_property
    def arrays(self):
        """The arguments of `backward`, in their order."""
        arrays = {name: self.inputs[name].copy() for name in ("d_out", "query", "key", "value")}
        arrays |= {"out": self.exact[0].astype(self.dtype), "lse": self.exact[1].astype(np.float32)}
        has_use = {name: np.zeros(array.shape[:2], bool) for name, array in arrays.items()}
        for b, queries, keys in self.sequences:
            reach = self.in_reach(queries, keys)
            has_use["query"][b, queries], has_use["key"][b, keys] = reach.any(axis=1), reach.any(axis=0)
            has_use["out"][b, queries] = True
        for name, rule in {"query": "query", "key": "key", "value": "key", "out": "out", "lse": "out"}.items():
            arrays[name][~has_use[rule]] = np.nan
        arrays["d_out"][~has_use["out" if self.sinks else "query"]] = np.nan
        arrays = {name: self.in_form(name, array) for name, array in arrays.items()}

        _, queries, keys = zip(*self.sequences, strict=True)
        if self.form == "packed":
            arrays["cu_seqlens_q"] = np.int32([0, *[own.stop for own in queries]])
            arrays["cu_seqlens_k"] = np.int64([0, *[own.stop for own in keys]])
        elif self.form == "head major":
            ends = np.int32([own.stop for own in keys]), np.int64([own.start for own in keys])
            arrays["lengths"], arrays["left_pads"] = ends if self.flashmask is None else (None, None)
            arrays["ranges"] = self.flashmask
        elif self.flashmask is not None:
            arrays["startend_row_indices"] = self.flashmask
        optional = {name: self.in_form(name, self.inputs[name]) for name in ("sinks", "d_lse") if getattr(self, name)}
        return arrays | optional | ({"alibi_slopes": self.slopes} if self.alibi else {})

    def put(self, backend):
        return {name: None if array is None else backend.put(array) for name, array in self.arrays.items()}

    def call(self, arrays):
        options = {name: array for name, array in arrays.items() if name in ("sinks", "d_lse", "alibi_slopes")}
        options |= {"seed": SEED} if self.settings.get("dropout") else {}
        return self.op.backward(*[array for name, array in arrays.items() if name not in options], **options)

    def run(self, backend, **changes):
        return [backend.get(array) for array in backend.run(self.call, self.put(backend) | changes)]

    def check(self, backend, **changes):
        self.assert_close(self.run(backend, **changes))

    def assert_close(self, gradients):
        """Row by row, so that no wrong row hides among right ones. NaN fails."""
        assert len(gradients) == 3 + self.sinks
        names = ("query", "key", "value", "sinks")
        for name, actual, *others in zip(names, gradients, self.exact[2:], self.rounded[2:], strict=False):
            exact, rounded = (self.in_form(name, array) for array in others)
            assert (actual.dtype, actual.shape) == (self.dtype, exact.shape)
            norm, error, pytorchs = (
                np.linalg.norm(array, axis=-1) for array in (exact, actual.astype(np.float64) - exact, rounded - exact)
            )
            if not norm.size:
                continue
            allowed = TOLERANCES[self.dtype] * (norm + max(norm.mean(), 1)) + pytorchs.max()
            wrong = np.argwhere(np.atleast_1d(~(error <= allowed)))
            assert not len(wrong), (
                f"{len(wrong)} rows are wrong in d_{name}; {wrong[0]} by {np.atleast_1d(error)[tuple(wrong[0])]}"
            )
            if name != "sinks":
                assert not actual[np.isnan(self.arrays[name]).all(axis=-1)].any(), (
                    f"d_{name} is not 0 where it has no use"
                )
            if actual.itemsize == 2 and np.count_nonzero(norm) >= 64:  # in fewer rows, PyTorch may be lucky
                assert error.max() <= 2 * pytorchs.max() + 1e-4, f"rows are wrong in d_{name}, by more than PyTorch's"
