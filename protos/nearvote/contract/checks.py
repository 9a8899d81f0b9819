"""Checks of arguments that several packages take."""

from numbers import Integral

from nearvote.contract.errors import InvalidInputError


def whole_number(name: str, value: object, least: int = 1) -> int:
    """The argument as a plain integer, once it has proved to be one from `least` up."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise InvalidInputError(f"{name} must be a whole number from {least}, not {value!r}.")
    return int(value)
