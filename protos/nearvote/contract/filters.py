"""Which references a request may find."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple, Self, TypeAlias

from nearvote.contract.errors import InvalidInputError, LimitError

Value: TypeAlias = int | str
Where: TypeAlias = Mapping[str, Value | Iterable[Value]]

MAX_FILTER_VALUES = 1 << 20
_PLAIN = {int, str}


class Filter(NamedTuple):
    """A reference passes if its class is among `classes`, and each attribute named has one of that one's values."""

    classes: tuple[Value, ...] | None = None
    where: tuple[tuple[str, tuple[Value, ...]], ...] = ()

    @classmethod
    def of(cls, classes: Value | Iterable[Value] | None, where: Where | None) -> Self | None:
        """Check a caller's arguments. None if they let every reference pass."""
        if where is not None and type(where) is not dict and not isinstance(where, Mapping):
            raise InvalidInputError(f"where maps attributes to values, such as {{'store': 'oslo'}}, not {where!r:.60}.")
        if classes is None and not where:
            return None
        conditions = tuple([(name, _values(name, values)) for name, values in where.items()]) if where else ()
        return cls(None if classes is None else _values("classes", classes), conditions)

    def __str__(self) -> str:
        named = [*([] if self.classes is None else [("classes", self.classes)]), *self.where]
        return " and ".join(f"{name}={list(values[:10])!r:.200}" for name, values in named[:10])


def _values(name: str, given: Any) -> tuple[Value, ...]:
    if type(given) in _PLAIN:
        return (given,)
    if type(given) is not list:
        given = given.tolist() if hasattr(given, "tolist") else given
        given = given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else (given,)
    values = tuple(given)
    if len(values) > MAX_FILTER_VALUES:
        raise LimitError(f"A filter takes {MAX_FILTER_VALUES:,} values at most, and {name} has {len(values):,}.")
    if _PLAIN.issuperset(map(type, values)):
        return values
    for value in values:
        if not isinstance(value, str | Integral):
            raise InvalidInputError(f"{name} takes integers or strings, not {value!r:.60}.")
    return tuple(str(value) if isinstance(value, str) else int(value) for value in values)
