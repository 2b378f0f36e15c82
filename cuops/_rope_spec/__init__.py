"""Rotary tables from a Hugging Face ``config.json``.

In the order that a config passes through them:

- ``source``: a path, dict or config object becomes a plain mapping.
- ``keys``: typed access to that mapping, which remembers what was read.
- ``families``, ``wrappers``: the tables of what differs from model to model. ``family`` defines their columns,
  ``rules`` has the helpers that their entries use, and ``quirks`` has the entries that need a function.
- ``lookup``: finds the language model and its row.
- ``blocks``: finds the rope parameters, in any of their spellings.
- ``frequencies``: one formula per rope type.
- ``layers``: which layer uses which parameters.
- ``rotation``: puts those together into what one layer does to a head.
- ``ignored``: reports the keys that had no effect.
- ``resolve``: takes a config through all of the above.
- ``spec``: the public class and the table.
"""

from cuops._rope_spec.spec import RopeSpec

__all__ = ["RopeSpec"]
