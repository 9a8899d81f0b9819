"""Changes to an index on the wire."""

from typing import Any

from nearvote.contract.errors import InvalidInputError
from nearvote.contract.wire.requests import decode_options, decode_queries
from nearvote.contract.wire.values import decode_values, decode_where
from nearvote.v1 import classifier_pb2 as pb


def decode_change(request: pb.WriteRequest) -> tuple[Any, dict[str, Any]]:
    """The name of the method of `Index` that a request calls, and its keyword arguments."""
    method = request.WhichOneof("change")
    if method is None:
        raise InvalidInputError("A write holds one of add, remove, relabel, rename and set; this one has none.")
    return method, _DECODERS[method](getattr(request, method))


def _add(add: pb.Add) -> dict[str, Any]:
    columns = {name: decode_values(values) for name, values in add.attributes.items()}
    return {
        "images": decode_queries(add),
        "labels": _labels(add.labels),
        "names": add.names[:] or None,
        "attributes": {name: values[0] if len(values) == 1 else values for name, values in columns.items()} or None,
    }


def _remove(remove: pb.Remove) -> dict[str, Any]:
    return {
        field.name: decode_where(value) if field.name == "where" else decode_values(value)
        for field, value in remove.ListFields()
    }


def _relabel(relabel: pb.Relabel) -> dict[str, Any]:
    labels = _labels(relabel.labels)
    return {"references": decode_values(relabel.references), "labels": labels[0] if len(labels) == 1 else labels}


def _rename(rename: pb.Rename) -> dict[str, Any]:
    old, new = decode_values(rename.old_labels), decode_values(rename.new_labels)
    if not len(old) == len(new) == len(set(old)):
        raise InvalidInputError("A rename needs one new label for each old one, and names no old one twice.")
    return {"mapping": dict(zip(old, new, strict=True))}


def _set(change: pb.SetDefaults) -> dict[str, Any]:
    return decode_options(change.defaults) | ({"reject": change.reject} if change.HasField("reject") else {})


def _labels(labels: pb.Labels) -> list[Any]:
    """Whichever list is filled: a caller need not set `are_strings`."""
    if labels.integers and labels.strings:
        raise InvalidInputError("Labels must be all integers or all strings; these are both.")
    return labels.strings[:] or labels.integers[:]


_DECODERS: dict[str, Any] = {"add": _add, "remove": _remove, "relabel": _relabel, "rename": _rename, "set": _set}
