"""Options that are chosen when an object is made. Assigning one later would do nothing."""

from collections.abc import Callable
from typing import Any

from tartlet_sdk._errors import InvalidArgument


class Fixed:
    """An attribute that users may set only to the value in effect, as a note to themselves.

    Its owner has those values in `_made_with`, each in the form that `key` gives. A value that is
    not of the option's `types` is the user's own, and is simply kept.
    """

    def __init__(self, *types: type, key: Callable[[Any], Any] = lambda value: value) -> None:
        self._types = types
        self._key = key

    def _is_option(self, value: Any) -> bool:
        return isinstance(value, self._types)

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner = owner.__name__
        self._name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None or self._name not in vars(instance):
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        return vars(instance)[self._name]

    def __set__(self, instance: Any, value: Any) -> None:
        is_made = hasattr(instance, "_made_with")  # A subclass may set it before `__init__`.
        is_option = is_made and self._is_option(value)
        if is_option and not self._is_in_effect(value, instance):
            raise InvalidArgument(
                f"assigning `{self._name}` would change nothing: it is chosen once, as in "
                f"{self._owner}({self._name}=...). Make a new {self._owner}, or give an attribute "
                "of your own another name."
            )
        vars(instance)[self._name] = value

    def __delete__(self, instance: Any) -> None:
        Fixed.__get__(self, instance, type(instance))
        del vars(instance)[self._name]

    def _is_in_effect(self, value: Any, instance: Any) -> bool:
        made_with = instance._made_with
        try:
            return self._name in made_with and bool(self._key(value) == made_with[self._name])
        except InvalidArgument:
            return False
