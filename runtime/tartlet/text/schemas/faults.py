"""Finds the keyword for which llguidance refuses a rewritten schema, and mends or reports it.

llguidance tells only why, not where. A fault may also lie in how several parts combine, so parts
are not tried alone: keywords are added to an empty schema, in a bisection, until it fails.
"""

import re
from bisect import bisect_left
from collections.abc import Callable

from tartlet.errors import TartletError, invalid
from tartlet.text.schemas.document import Node
from tartlet.text.schemas.rewriting import LOWER_BOUNDS, UPPER_BOUNDS, Part, Rewriter

Check = Callable[[Node], str]  # Why llguidance refuses a schema, or nothing.

# Keywords are added in this order: structure, then the unlisted, then those that llguidance
# accepts or refuses according to the rest.
_RANKS = dict.fromkeys(("$ref", "allOf", "anyOf", "properties", "prefixItems", "items"), 0)
_RANKS |= {"additionalProperties": 2, "patternProperties": 3}
_RANKS |= {"minProperties": 4, "maxProperties": 4, "oneOf": 5}
# Each keyword on the left covers what those on the right leave, so alone it would cover more.
_COVERS_THE_REST = {
    "additionalProperties": {"properties", "patternProperties"},
    "items": {"prefixItems"},
}
_WIDEST = 1e18  # Of the bounds for which llguidance can always write a regex.
_UNSATISFIABLE = "Unsatisfiable schema: "
_IN_DEFINITION = re.compile(r" while processing \S*?(#/\$defs/\w+)")


def mend(rewriter: Rewriter, check: Check) -> None:
    """Changes its result until llguidance accepts it, or refuses the schema."""
    unsatisfiable: TartletError | None = None
    while fault := check(rewriter.result):
        if fault.startswith("Failed to generate regex") and _narrow_bounds(rewriter.parts):
            continue
        part, keyword, fault = _culprit(rewriter, check, fault)
        cause = _IN_DEFINITION.sub("", fault).removeprefix(_UNSATISFIABLE)
        if fault.startswith(_UNSATISFIABLE):
            place = rewriter.document.place(part.source)
            unsatisfiable = unsatisfiable or invalid(
                f"the schema can't be followed at {place}: with {part.keyword or keyword}, "
                f"nothing satisfies it ({cause})."
            )
            # llguidance refuses an empty definition even where it is optional.
            definition = _IN_DEFINITION.search(fault)
            if not definition or not _forbid(rewriter.parts, definition[1]):
                raise unsatisfiable
        elif rewriter.strict:
            raise rewriter.refusal(part.source, part.keyword or keyword, cause)
        else:
            _replace(part.rewritten, _without(part.rewritten, {keyword}))


def _culprit(rewriter: Rewriter, check: Check, fault: str) -> tuple[Part, str, str]:
    """The part and the keyword with which the schema begins to fail, and how it fails then."""
    parts = rewriter.parts
    wholes = [dict(part.rewritten) for part in parts]
    keywords = [(number, key) for number, whole in enumerate(wholes) for key in whole]
    keywords = [entry for entry in keywords if entry[1] not in ("$defs", "x-guidance")]
    keywords.sort(key=lambda entry: _RANKS.get(entry[1], 1))
    faults = {len(keywords): fault}

    def fails(count: int) -> bool:
        rewriter.document.check_time()
        held_back: list[set[str]] = [set() for _ in parts]
        for number, key in keywords[count:]:
            held_back[number].add(key)
        for part, whole, keys in zip(parts, wholes, held_back, strict=True):
            _replace(part.rewritten, _without(whole, keys))
        faults[count] = check(rewriter.result)
        return bool(faults[count])

    count = bisect_left(range(len(keywords)), True, key=fails)
    for part, whole in zip(parts, wholes, strict=True):
        _replace(part.rewritten, whole)
    if count == 0:
        raise invalid(f"the schema is invalid at #/x-guidance: {faults[0]}")
    number, keyword = keywords[count - 1]
    return parts[number], keyword, faults[count]


def _without(node: Node, keywords: set[str]) -> Node:
    """A copy that allows at least as much."""
    keywords = keywords | {key for key, others in _COVERS_THE_REST.items() if others & keywords}
    rest = {key: value for key, value in node.items() if key not in keywords}
    return rest | {"anyOf": node["oneOf"]} if "oneOf" in keywords else rest


def _replace(node: Node, contents: Node) -> None:
    node.clear()
    node.update(contents)


def _narrow_bounds(parts: list[Part]) -> bool:
    """Bounds such as those of int64 and of a double. Tells whether there were any."""
    narrowed = False
    for node, _, _ in parts:
        for keyword in node.keys() & {*LOWER_BOUNDS, *UPPER_BOUNDS}:
            sign = -1 if keyword in LOWER_BOUNDS else 1
            if sign * node[keyword] > _WIDEST:
                node[keyword] = sign * _WIDEST
                narrowed = True
    return narrowed


def _forbid(parts: list[Part], reference: str) -> bool:
    """Makes each use of a definition false. Tells whether there were any."""
    users = [part.rewritten for part in parts if part.rewritten.get("$ref") == reference]
    for node in users:
        del node["$ref"]
        node["allOf"] = [False]
    return bool(users)
