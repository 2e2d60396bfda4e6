"""How a name that a user gives picks one of the served models."""

from tartlet.errors import TartletError


def find_model(name: str | None, served: list[str]) -> str:
    """None is the first. The last part of a name will do, if only one model has it."""
    matches = served[:1] if name is None else [model for model in served if model == name]
    matches = matches or [model for model in served if model.rstrip("/").split("/")[-1] == name]
    if len(matches) != 1:
        listed = ", ".join(served) or "none"
        raise TartletError("not-found", f"no model is served as {name!r}. Served: {listed}.")
    return matches[0]
