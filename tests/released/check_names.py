"""Check a list of released names: each exists, and takes the same parameters in the same order.

A line of the list is a dotted name and its parameters. Parameters added since must have defaults.
"""

import inspect
import pkgutil
import sys
from pathlib import Path

import checkpoint  # noqa: F401  (in a clone, a top-level file brings 0.1.0's modules with it)

for line in Path(sys.argv[1]).read_text().splitlines():
    name, *released = line.split()
    found = pkgutil.resolve_name(name)
    if released:
        now = [p for p in inspect.signature(found).parameters.values() if p.name != "self"]
        assert [p.name for p in now[: len(released)]] == released, name
        for added in now[len(released) :]:
            variadic = added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)
            assert variadic or added.default is not added.empty, name
