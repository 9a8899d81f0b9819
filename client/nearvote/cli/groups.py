"""Lets several commands share a set of options, which typer alone can't."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any


class Group:
    """The base of a dataclass whose fields are typer options. A command takes it as one parameter."""

    def given(self) -> dict[str, Any]:
        """The options that the user set, as keyword arguments."""
        return {name: value for name, value in vars(self).items() if value is not None}


def flattened(command: Callable[..., None], around: Callable[[], AbstractContextManager[None]]) -> Callable[..., None]:
    """Show typer each group's fields in place of the group. The call gets the groups, and runs inside `around`."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, type[Group]] = {}
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, Group):
            groups[name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def call(**values: Any) -> None:
        built = {
            name: group(**{field: values.pop(field) for field in inspect.signature(group).parameters})
            for name, group in groups.items()
        }
        with around():
            command(**values, **built)
        sys.stdout.flush()  # now, while typer still handles a closed pipe

    call.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call
