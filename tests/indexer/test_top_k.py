"""TopK against a stable sort. Most tests have the same k and dtype, since the emulator builds a kernel for each."""

import dataclasses

import numpy as np
import pytest
import samples
import top_k_oracle as oracle
from backends import BFLOAT16, Emulator
from hypothesis import given
from hypothesis import strategies as st
from top_k_oracle import SPREADS, spread_rows

import cuops
from cuops._arrays import Layout
from cuops._core import Op, index, read, written
from cuops._ops.indexer import selection_plan
from cuops._ops.indexer.selection import Selection, Slots
from cuops._ops.indexer.selection_plan import Team, selection_job
from cuops._runtime import compiler

K = 512


def choose(backend, scores, k=K, lengths=None, **placement):
    lengths = np.int32([scores.shape[1]] * len(scores) if lengths is None else lengths)
    return backend.get(backend.run(cuops.TopK(k), backend.put(scores, **placement), backend.put(lengths)))


def check(backend, scores, k=K, lengths=None, **placement):
    np.testing.assert_array_equal(choose(backend, scores, k, lengths, **placement), oracle.top_k(scores, k, lengths))


@pytest.fixture(autouse=True)
def _small_teams(request, monkeypatch):
    """Has the emulator share a long row between four small blocks, which have marks for 8192 scores each."""
    if "backend" in request.fixturenames and isinstance(backend := request.getfixturevalue("backend"), Emulator):
        request.getfixturevalue("pretend")(backend, 90)
        monkeypatch.setattr(selection_plan, "_teams", lambda gpu: [(2**31, Team(4, 64))])


def test_distinct_scores_that_lie_close(backend):
    rows = 2 if isinstance(backend, Emulator) else 33
    scores = np.tile(np.linspace(1, 1.245, 16385, endpoint=False, dtype=np.float32), (rows, 1))
    assert choose(backend, scores, 2048).tolist() == [list(range(14337, 16385))] * rows


def test_the_lowest_indices_win_a_tie(backend):
    scores = np.zeros((1, 4096), np.float32)
    scores[:, -10:], scores[:, 1:4000:2] = 1, -0.0
    assert choose(backend, scores, 2048).tolist() == [[*range(2038), *range(4086, 4096)]]


@pytest.mark.parametrize("never", [np.nan, -np.inf])
@pytest.mark.parametrize("columns", [500, 600])
def test_nan_and_minus_infinity_are_never_chosen(backend, never, columns):
    scores = np.full((1, columns), never, np.float32)
    scores[0, [3, 77, 499]] = [np.inf, np.finfo(np.float32).min, 0]
    assert choose(backend, scores).tolist() == [[3, 77, 499] + [-1] * (K - 3)]


def test_short_rows_beside_long_ones(backend):
    scores, lengths = spread_rows(9000, names=["normal"] * 8), [9000, 0, -4, 1, K - 1, K, K + 1, 8193]
    for row, length in zip(scores, lengths, strict=True):
        row[max(length, 0) :] = np.inf
    chosen = choose(backend, scores, K, lengths)
    np.testing.assert_array_equal(chosen, oracle.top_k(scores, K, lengths))
    assert chosen[1:4].tolist() == [[-1] * K, [-1] * K, [0] + [-1] * (K - 1)]


@pytest.mark.parametrize(
    "columns", [509, 601, 5003, 12001, 40001], ids=["short", "just long", "one block", "a cluster", "two windows"]
)
def test_every_spread(backend, columns):
    check(backend, spread_rows(columns))


@pytest.mark.parametrize("dtype", [BFLOAT16, pytest.param(np.float16, marks=pytest.mark.variant)])
@pytest.mark.parametrize("k", [1, pytest.param(8192, marks=pytest.mark.variant)])
def test_narrow_dtypes_and_the_ends_of_k(backend, dtype, k):
    check(backend, spread_rows(9001, dtype), k, shift=3)


@given(
    names=st.lists(st.sampled_from(list(SPREADS)), min_size=1, max_size=3),
    columns=st.integers(0, 20000),
    shift=st.integers(0, 3),
    seed=st.integers(0, 99),
)
def test_any_rows_agree_with_a_stable_sort(backend, names, columns, shift, seed):
    lengths = np.random.default_rng(seed).integers(columns // 4 - 9, columns + 1, len(names))
    check(backend, spread_rows(columns, seed=seed, names=names), K, lengths, shift=shift, gaps=seed % 3)


@given(k=st.integers(1, 300), columns=st.integers(0, 600), seed=st.integers(0, 99))
def test_numpy_agrees_with_a_stable_sort_at_any_k(k, columns, seed):
    scores = spread_rows(columns, seed=seed)
    np.testing.assert_array_equal(cuops.TopK(k)(scores), oracle.top_k(scores, k))


@pytest.mark.parametrize("backend", ["emulator"], indirect=True)
def test_usual_spreads_need_no_radix_selection(backend, plant):
    """Which would take twice as long."""
    plant("return select_by_radix(crossing.wanted, keys);", "__builtin_trap();")
    names = ["normal", "negative", "equal", "ascending", "descending", "narrow", "ties of a few", "masked by a number"]
    for columns in (5003, 40001):
        check(backend, spread_rows(columns, names=names))
    check(backend, np.arange(163840, dtype=np.float32)[None])
    with pytest.raises(AssertionError, match="top_k on"):
        check(backend, spread_rows(5003, names=["subnormal"]))


@pytest.mark.parametrize("backend", ["emulator"], indirect=True)
def test_warps_that_run_ahead(backend, monkeypatch):
    monkeypatch.setattr("emulator.EMULATOR.runs_ahead", True)
    check(backend, spread_rows(40001), K, [40001, 5003, 300] * 5 + [40001])


@pytest.mark.parametrize("arch", [90, *(pytest.param(arch, marks=pytest.mark.variant) for arch in (75, 80, 120))])
def test_each_team_compiles_without_spills(arch):
    scores, out = Layout.new("scores", "float32", (4, 9000)), Layout.new("out", "int32", (4, 2048))
    rows, table = Layout.new("lengths", "int32", (4,)), Layout.new("table", "int32", (4, 9))
    for plan in selection_plan.selection_alternatives(
        samples.gpu(arch), Selection(scores, out, rows, Slots(table, 64, rows))
    ):
        _, log = compiler.compile_cubin(plan.source, f"sm_{arch}", "--ptxas-options=-v")
        assert " 0 bytes spill stores" in log and "warning" not in log, log


def test_rows_that_lie_far_apart(backend):
    """Row 512 starts at element 2^31. The rows between are empty, and their memory is never touched."""
    stride, scores = 2**22, spread_rows(700, names=["normal"])
    buffer = backend.buffer(4 * (512 * stride + 700))
    backend.write(buffer, 4 * 512 * stride, scores.view(np.uint8)[0])
    rows = slice(None, None, 256 if isinstance(backend, Emulator) else 1)
    lengths = np.int32([0] * 512 + [700])[rows]
    view = backend.view(buffer, scores.dtype, (len(lengths), 700), (stride * rows.step, 1), 0)
    chosen = backend.get(backend.run(cuops.TopK(K), view, backend.put(lengths)))
    np.testing.assert_array_equal(chosen[-1:], oracle.top_k(scores, K))
    assert (chosen[:-1] == -1).all()


def test_a_length_past_the_row_is_reported(backend):
    with pytest.raises(IndexError, match="lengths holds 701 at entry 1"):
        choose(backend, spread_rows(700)[:3], K, [700, 701, 5])


@dataclasses.dataclass(frozen=True)
class ToSlots(Op):
    """The selection as `Indexer` runs it, over pages of 48."""

    _ARGUMENTS = (read("scores"), written("out"), index("lengths"), index("table"), index("sequences"))

    def _prepare(self, scores, out, lengths, table, sequences):
        return selection_job(Selection(scores, out, lengths, Slots(table, 48, sequences)))


class TestSlots:
    scores, lengths, sequences = spread_rows(9000, names=["normal"] * 3), [9000, 0, 100], [1, 77, 0]
    keys = oracle.top_k(scores, K, lengths)
    table = np.random.default_rng(0).integers(0, 2**31 // 48, (2, 188))

    def run(self, backend, table):
        self.out = backend.put(np.full((3, K), 7, np.int32))
        arrays = map(backend.put, (np.int32(self.lengths), table, np.int32(self.sequences)))
        backend.run(ToSlots()._run, (backend.put(self.scores), self.out, *arrays))

    def test_only_the_pages_of_chosen_keys_count(self, backend):
        table = self.table.copy()
        table[0, 3:] = table[1, np.setdiff1d(np.arange(188), self.keys[0] // 48)] = -1
        self.run(backend, table)
        slots = self.table[[[1], [0], [0]], self.keys // 48] * 48 + self.keys % 48
        np.testing.assert_array_equal(backend.get(self.out), np.where(self.keys < 0, -1, slots))

    @pytest.mark.parametrize("page", [-1, 2**31 // 48, 2**32 + 1])
    def test_a_bad_page_is_reported(self, backend, page):
        table = self.table.copy()
        table[0, 2] = page
        with pytest.raises(IndexError, match=rf"to_slots\[0\] holds {page} at element 2"):
            self.run(backend, table)
        assert (backend.get(self.out)[2, 96:] == (-1 if backend.on_device else 7)).all()

    def test_a_short_table_is_reported(self, backend):
        with pytest.raises(IndexError, match=r"at sequence 1, but that row of to_slots\[0\] has no page"):
            self.run(backend, self.table[:, :100])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scores": np.zeros((2, 9))}, TypeError, "scores has dtype float64"),
        ({"scores": np.zeros(9, np.float32)}, ValueError, r"scores has shape \[9\]"),
        ({"scores": np.zeros((2, 18), np.float32)[:, ::2]}, ValueError, "scores has a stride of 2"),
        ({"lengths": np.ones(3, np.int32)}, ValueError, r"lengths has shape \[3\]"),
        ({"lengths": np.ones(2, np.float32)}, TypeError, "lengths has dtype float32"),
        ({"out": np.zeros((2, 4), np.int64)}, TypeError, "out has dtype int64"),
        ({"out": np.zeros((2, 5), np.int32)}, ValueError, r"out has shape \[2, 5\], but needs \[2, 4\]"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        cuops.TopK(4)(**{"scores": np.zeros((2, 9), np.float32), **change})


@pytest.mark.parametrize(("k", "error"), [(0, ValueError), (8193, ValueError), (2.0, TypeError)])
def test_bad_k(k, error):
    with pytest.raises(error, match=f"k is {k}"):
        cuops.TopK(k)
