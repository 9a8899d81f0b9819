"""Changes to an index on the wire."""

from typing import Any

from nearvote.contract.errors import InvalidInputError
from nearvote.contract.wire.requests import decode_options, decode_queries
from nearvote.contract.wire.values import decode_value, decode_values, decode_where
from nearvote.v1 import classifier_pb2 as pb


def decode_change(request: pb.WriteRequest) -> tuple[Any, dict[str, Any]]:
    """The name of the method of `Index` that a request calls, and its keyword arguments."""
    method = request.WhichOneof("change")
    if method is None:
        raise InvalidInputError("A write holds one of add, remove, relabel, rename and set; this one has none.")
    return method, _DECODERS[method](getattr(request, method))


def _add(add: pb.Add) -> dict[str, Any]:
    attributes = {
        one.name: decode_values(one.each) if one.HasField("each") else decode_value(one.all) for one in add.attributes
    }
    if len(attributes) < len(add.attributes):
        raise InvalidInputError("An attribute is given twice.")
    return {
        "images": decode_queries(add),
        "labels": _labels(add),
        "names": add.names[:] or None,
        "attributes": attributes or None,
        "names_from_files": add.names_from_files,
    }


def _remove(remove: pb.Remove) -> dict[str, Any]:
    return {
        field.name: decode_where(value) if field.name == "where" else decode_values(value)
        for field, value in remove.ListFields()
    }


def _relabel(relabel: pb.Relabel) -> dict[str, Any]:
    return {"references": decode_values(relabel.references), "labels": _labels(relabel)}


def _rename(rename: pb.Rename) -> dict[str, Any]:
    old, new = decode_values(rename.old_labels), decode_values(rename.new_labels)
    if not len(old) == len(new) == len(set(old)):
        raise InvalidInputError("A rename needs one new label for each old one, and names no old one twice.")
    return {"mapping": dict(zip(old, new, strict=True))}


def _set(change: pb.SetDefaults) -> dict[str, Any]:
    return decode_options(change.defaults) | ({"reject": change.reject} if change.HasField("reject") else {})


def _labels(change: pb.Add | pb.Relabel) -> Any:
    """One label, a list, or None. A caller need not set `are_strings`."""
    labels, label = change.labels, decode_value(change.label)
    if sum((bool(labels.integers), bool(labels.strings), label is not None)) > 1:
        raise InvalidInputError("Give one label for all, or integers for each, or strings for each: only one of those.")
    return (labels.strings[:] or labels.integers[:]) if label is None and change.HasField("labels") else label


_DECODERS: dict[str, Any] = {"add": _add, "remove": _remove, "relabel": _relabel, "rename": _rename, "set": _set}
