"""Makes small inputs take each of the ways in which work is handed out."""

import pytest

from cuops._core.specialise import forget_calls
from cuops._ops.attention import key_value, plan, teams
from cuops._ops.attention.latent import loops

WAYS = {"whole": 1, "shares": 9, "lists": 9, "teams": 9}
"""Each way, with a number of multiprocessors that makes it interesting."""

_ONE_PASS = plan._Planner.one_pass


def in_teams_of_three(planner, loop, *arguments, **options):
    blocks = min(teams.most_team_blocks(planner.gpu, loop), 3) * planner.may_cut(loop)
    return plan.in_teams(planner.gpu, loop, blocks) if blocks else _ONE_PASS(planner, loop, *arguments, **options)


def runs(name, way, *, is_variant=False):
    """Parameters (name, way, backend). Most ways leave one of the emulator's two thread orders to `--variants`."""
    plain = {"whole": ["emulator_backwards"], "teams": ["emulator", "emulator_backwards"]}.get(way, ["emulator"])
    marks = {"emulator": pytest.mark.variant, "emulator_backwards": pytest.mark.variant, "cupy": pytest.mark.gpu}
    return [
        pytest.param(name, way, backend, marks=() if backend in plain and not is_variant else mark)
        for backend, mark in marks.items()
    ]


def require_teams(monkeypatch):
    """Forces teams, and fails the test if a loop is planned that has none."""

    def one_pass(planner, loop, *arguments, **options):
        assert teams.most_team_blocks(planner.gpu, loop) and planner.may_cut(loop), "this case has no teams"
        return in_teams_of_three(planner, loop)

    force(monkeypatch, "teams")
    monkeypatch.setattr(plan._Planner, "one_pass", one_pass)


def force(monkeypatch, way):
    """Whole work tiles, equal shares, work lists or teams. In all but the first, any length may be cut."""
    monkeypatch.setattr(plan, "ONE_PASS_SEQUENCES", 0 if way == "lists" else 10**6)
    monkeypatch.setattr(plan, "ONE_PASS_WAVES", 0 if way == "lists" else 10**6)
    for module, name in ((key_value, "_THIN"), (key_value, "_MIDDLE"), (key_value, "_WIDE"), (loops, "_COSTS")):
        costs = getattr(module, name)._replace(short_keys=2**30 if way == "whole" else 0, least_keys=16)
        monkeypatch.setattr(module, name, costs)
    monkeypatch.setattr(plan, "FEW_LISTED_STEPS", 0)
    monkeypatch.setattr(plan, "team_blocks", lambda gpu, loop, *sizes: 0)
    if way == "teams":
        monkeypatch.setattr(plan._Planner, "one_pass", in_teams_of_three)
    if way == "whole":
        monkeypatch.setattr(plan._Planner, "may_cut", lambda planner, loop: False)
    if way != "lists":
        monkeypatch.setattr(plan._Planner, "thin_beside", lambda *arguments: None)
    forget_calls()


def mostly_variants(names, *plain):
    """Parameters of which only those in `plain` run without `--variants`."""
    assert set(plain) <= set(names)
    return [pytest.param(name, marks=() if name in plain else pytest.mark.variant) for name in names]
