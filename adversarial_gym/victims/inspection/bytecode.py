"""Which names a piece of code reads, and which it writes to as it runs."""

import dis
import re
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

_NAMED = re.compile(r"(LOAD|STORE|DELETE)_(ATTR|METHOD|GLOBAL|DEREF|NAME)$")
# The methods that change a container in place, and torch's, which end in one underscore.
_MUTATOR = re.compile(
    r"(append|extend|pop)(left)?|add|clear|discard|fill|insert|remove|setdefault|update|[a-z]+_"
)
_CLOCKS = {"monotonic", "perf_counter", "process_time"}  # their readings look like any fraction


class Names(NamedTuple):
    """Of attributes, variables and constant keys alike, since bytecode does not say whose."""

    read: set[str]
    assigned: set[str]
    mutated: set[str]


@cache
def names_in(code: CodeType) -> Names:
    """Those of the code, and of the functions that it defines.

    >>> def act(self): self.calls += 1; self.log[0].append(self.gain)
    >>> names = names_in(act.__code__)
    >>> sorted(names.read), names.assigned, names.mutated
    (['append', 'calls', 'gain', 'log'], {'calls'}, {'log'})
    """
    names = Names(set(), set(), set())
    # The links of `a.b["c"].d` all start at one place in the source, which is how they are joined.
    chains: dict[Any, list[str]] = {}
    lines: dict[Any, set[str]] = {}
    previous = dis.Positions()
    for each in dis.get_instructions(code):
        place, name = each.positions or dis.Positions(), each.argval
        chain = chains.setdefault((place.lineno, place.col_offset), [])
        if each.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
            names.mutated.update(chain[-2:])
        elif each.opname == "LOAD_CONST" and isinstance(name, str):
            names.read.add(name)
            if place.col_offset == (previous.end_col_offset or 0) + 1:  # just inside a bracket
                chains[previous.lineno, previous.col_offset].append(name)
        elif isinstance(name, CodeType):
            for found, inner in zip(names, names_in(name), strict=True):
                found.update(inner)
        elif _NAMED.match(each.opname) and not each.opname.startswith("LOAD"):
            names.assigned.update({name} - set(code.co_cellvars))
        elif _NAMED.match(each.opname):
            names.read.add(name)
            names.mutated.update(chain[-2:] if _MUTATOR.fullmatch(name) else ())
            lines.setdefault(place.lineno, set()).add(name)
            chain.append(name)
        previous = place
    names.mutated.update(*(line for line in lines.values() if line & _CLOCKS))
    return names
