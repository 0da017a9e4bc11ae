"""Attributes that are made on first use, and that a pickled copy makes for itself."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):
    """Before Python 3.12, `cached_property` has one lock for a whole class, which a fork can copy while it is held."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._make.__name__, self._make(instance))
        return value


class HasLazy:
    def __getstate__(self) -> dict[str, object]:
        kind = type(self)
        return {name: value for name, value in vars(self).items() if not isinstance(getattr(kind, name, None), lazy)}
