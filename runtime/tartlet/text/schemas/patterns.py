"""Puts a schema's `pattern` in the regex syntax of llguidance, which can't look around."""

import re

# An escape, a class, the opening of a look-around, or one character.
_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
_NOT_REGULAR = {"(?=", "(?!", "(?<=", "(?<!", r"\b", r"\B", r"\k"}
_NOT_REGULAR |= {f"\\{number}" for number in range(1, 10)}
# Negative look-aheads at the start, with patterns for what they leave.
_COMPLEMENTS = {
    r"(?!\.)": r"^([^.]|$)",  # Zod's email.
    r"(?!.*\.\.)": r"^([^.]|\.[^.])*\.?$",  # Zod's email.
    r"(?!^[-+.]*$)": r"[^-+.]",  # Pydantic's Decimal.
}


def regular_patterns(pattern: str) -> list[str | None]:
    """Patterns that a string must all match. None stands for one that no grammar can express."""
    tokens = _TOKEN.findall(pattern)
    if "]" not in tokens:  # Otherwise it may be Python's `[^]a]`.
        tokens = [r"[\s\S]" if token == "[^]" else token for token in tokens]
    tokens = [_without_nul(token) if _may_forbid_quoting(token) else token for token in tokens]
    first, *rest = _top_level(tokens) or [[]]
    if first != ["^"] or ["|"] in rest:
        return [_regular(tokens)]
    conditions: list[str | None] = []
    for group in rest:
        if group[0] == "(?=":
            conditions.append(_regular(["^(", *group[1:]]))
        elif group[0] == "(?!":
            conditions.append(_COMPLEMENTS.get("".join(group)))
        else:
            break
    body = [token for group in rest[len(conditions) :] for token in group]
    return [_regular(["^", *body]), *conditions]


def _may_forbid_quoting(token: str) -> bool:
    """Whether it is a negated class that may name a quote or a backslash."""
    if not token.startswith("[^"):
        return False
    ranges = re.findall(r"(?=(.)-(.))", token[2:-1])
    is_in_range = any(low <= mark <= high for low, high in ranges for mark in '"\\')
    return is_in_range or any(sign in token for sign in ('"', r"\\", r"\x", r"\u", r"\p"))


def _without_nul(negated_class: str) -> str:
    """llguidance lets a quote and a backslash into any class that has every control character."""
    members = negated_class[2:]
    return r"[^\x00" + ("\\" if members.startswith("-") else "") + members


def _top_level(tokens: list[str]) -> list[list[str]]:
    """Each outermost group, and each token between them."""
    groups: list[list[str]] = []
    depth = 0
    for token in tokens:
        if depth <= 0:
            groups.append([])
        groups[-1].append(token)
        depth += token.startswith("(") - (token == ")")
    return groups


def _regular(tokens: list[str]) -> str | None:
    return "".join(tokens) if _NOT_REGULAR.isdisjoint(tokens) else None
