"""Has small inputs take each of the ways in which work is handed out."""

from cuops._core.specialise import forget_calls
from cuops._ops.attention import key_value, plan
from cuops._ops.attention.latent import loops

WAYS = {"whole": 1, "shares": 9, "lists": 9}
"""With the multiprocessors that make each interesting."""


def force(monkeypatch, way):
    """Whole work tiles or equal shares in one pass, or work lists. In the last two, any length may be cut."""
    monkeypatch.setattr(plan, "ONE_PASS_SEQUENCES", 0 if way == "lists" else 10**6)
    monkeypatch.setattr(plan, "ONE_PASS_WAVES", 0 if way == "lists" else 10**6)
    for module, name in ((key_value, "_THIN"), (key_value, "_MIDDLE"), (key_value, "_WIDE"), (loops, "_COSTS")):
        costs = getattr(module, name)._replace(short_keys=2**30 if way == "whole" else 0, least_keys=16)
        monkeypatch.setattr(module, name, costs)
    if way == "whole":
        monkeypatch.setattr(plan._Planner, "may_cut", lambda planner, loop: False)
    if way != "lists":
        monkeypatch.setattr(plan._Planner, "thin_beside", lambda *arguments: None)
    forget_calls()
