"""A change's arguments, checked as `Index` checks them, as one request or as the parts of one."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from nearvote.client.exchanges import PART_BYTES, check_names, picture_parts
from nearvote.contract import (
    LIMITS,
    Array,
    DefaultOptions,
    Filter,
    Form,
    IndexInfo,
    InvalidInputError,
    NearvoteError,
    Queries,
    Where,
    as_batch,
    as_rows,
    is_text,
    needs_form,
    wire,
)
from nearvote.contract.labels import (
    as_attributes,
    as_labels,
    as_names,
    as_references,
    as_renaming,
    as_request_id,
    described,
)
from nearvote.contract.pictures import path_of
from nearvote.v1 import classifier_pb2 as pb

_PART_VALUES = 1 << 12  # labels, names and attributes in a part: within a message even if each is as long as can be
_FEW_ROWS = 256

_Fields = Iterator[tuple[dict[str, Any], bool]]  # of each part, and whether another follows


class Change:
    """Makes a write's requests anew for each attempt. All have one id, so that the server applies it once."""

    def __init__(
        self, index: str, request_id: str | None, fields: dict[str, Any] | Callable[[], _Fields], batch: Any = ()
    ) -> None:
        self._head: dict[str, Any] = {"index": index, "request_id": as_request_id(request_id) or uuid.uuid4().hex}
        self._fields, self._batch, self.rows = fields, batch, len(batch) if getattr(batch, "ndim", 1) else 1
        self.whole = pb.WriteRequest(**self._head, **fields) if isinstance(fields, dict) else None
        self._mishap: Exception | None = None

    def parts(self) -> Iterator[pb.WriteRequest]:
        """One attempt's requests. After an error they end early, and so the server changes nothing."""
        try:
            if self.whole:
                yield self.whole
            elif callable(self._fields):
                for fields, continued in self._fields():
                    yield pb.WriteRequest(**self._head, **fields, continued=continued)
        except Exception as error:  # gRPC would log it and cancel the call; the caller should get it
            self._mishap = error

    def explained(self, error: NearvoteError) -> Exception:
        """What the caller should get for the server's error."""
        if self._mishap or not isinstance(error, InvalidInputError):
            return self._mishap or error
        return error.within(0, lambda row: path_of(self._batch[row]) if row < self.rows else None)


def ids_in(reply: pb.WriteResponse) -> Array:
    """The ids that a write concerned."""
    return np.array(reply.ids[:], np.int64)


def needs_info(images: Queries) -> bool:
    """Whether `add` has to know the index: to read a table or a data set as it would, or to part an array into rows."""
    if hasattr(images, "labels") or needs_form(images):
        return True
    return isinstance(batch := as_batch(images), np.ndarray) and not _is_small(batch)


def add(
    index: str,
    info: IndexInfo | None,
    images: Queries,
    labels: Any,
    names: Any,
    attributes: Any,
    request_id: str | None,
) -> Change:
    """The change of `add`."""
    dataset = images if hasattr(images, "batch_for") and hasattr(images, "labels") else None
    batch = as_batch(images, Form.of(info) if info else None)
    head = {"names_from_files": names is None and dataset is not None and isinstance(batch, list)}
    if info and dataset and labels is None and dataset.from_text and "class_names" not in info.choices:
        # Among the classes 1, 2 and A, a folder called 1 is text, also in a source that lacks A.
        labels = list(map(str, dataset.labels.tolist())) if is_text(np.array(info.classes[:1])) else None
    labels, names, attributes = described(dataset, labels, names, attributes)

    if isinstance(batch, np.ndarray) and info and info.shape:
        batch = as_rows(batch, Form.of(info))
    if isinstance(batch, np.ndarray) and (_is_small(batch) or _is_lone(batch, labels, info)):
        # Only the index knows whether that is one image or several, so it checks how many of the rest there are.
        return Change(index, request_id, {"add": _tensor(batch) | _uncounted(labels, names, attributes)}, batch)

    count = len(batch)
    labels, names = as_labels(labels, count), None if names is None else as_names(names, count)
    columns = as_attributes(attributes, count)
    most = max(1, _PART_VALUES // (2 + len(columns)))

    def fields() -> _Fields:
        for first, rows, content in _image_parts(batch, most):
            own = slice(first, first + rows)
            told = {
                "labels": _labels(labels[own]),
                "names": names and names[own],
                "attributes": [
                    {"name": name, "each": wire.encode_values(cells[own])} for name, cells in columns.items()
                ],
            }
            yield {"add": head | content | told}, first + rows < count

    return Change(index, request_id, fields, batch)


def remove(index: str, references: Any, classes: Any, where: Where | None, request_id: str | None) -> Change:
    """The change of `remove`."""
    wanted = wire.encode_filter(Filter.of(classes, where))
    if references is None:
        return Change(index, request_id, {"remove": wanted})
    return _of_references(index, request_id, "remove", as_references(references), lambda _: wanted)


def relabel(index: str, references: Any, labels: Any, request_id: str | None) -> Change:
    """The change of `relabel`."""
    listed = as_references(references)
    checked = as_labels(labels, len(listed), "references")
    return _of_references(index, request_id, "relabel", listed, lambda own: {"labels": _labels(checked[own])})


def rename(index: str, mapping: Mapping[Any, Any], request_id: str | None) -> Change:
    """The change of `rename`."""
    names = as_renaming(mapping)
    fields = {"old_labels": wire.encode_values(names), "new_labels": wire.encode_values(names.values())}
    return Change(index, request_id, {"rename": fields})


def set_defaults(index: str, defaults: Mapping[str, Any], request_id: str | None) -> Change:
    """The change of `set`."""
    check_names(defaults, tuple(DefaultOptions.__annotations__))
    options = dict(defaults)
    if (reject := options.pop("reject", None)) is not None:
        reject = wire.option_field("reject", reject)
    return Change(index, request_id, {"set": {"defaults": wire.encode_options(options), "reject": reject}})


def _of_references(
    index: str, request_id: str | None, method: str, references: list[int | str], rest: Callable[[slice], Any]
) -> Change:
    def part(first: int) -> dict[str, Any]:
        own = slice(first, first + _PART_VALUES)
        return {method: {"references": wire.encode_values(references[own]), **rest(own)}}

    def fields() -> _Fields:
        for first in range(0, len(references), _PART_VALUES):
            yield part(first), first + _PART_VALUES < len(references)

    return Change(index, request_id, part(0) if len(references) <= _PART_VALUES else fields)


def _is_small(batch: Array) -> bool:
    return batch.nbytes <= PART_BYTES and (batch.ndim < 2 or len(batch) <= _FEW_ROWS)


def _is_lone(batch: Array, labels: Any, info: IndexInfo | None) -> bool:
    """Whether an index that has no shape yet may take the array for one image."""
    return not (info and info.shape) and batch.ndim < 4 and np.size(labels) == 1


def _uncounted(labels: Any, names: Any, attributes: Any) -> dict[str, Any]:
    checked = as_labels(labels, _count(labels))
    fields = {"labels": _labels(checked)} if _is_list(labels) else {"label": wire.encode_value(checked.item())}
    fields |= {"names": None if names is None else as_names(names, _count(names)), "attributes": []}
    for name, given in (attributes if hasattr(attributes, "items") else as_attributes(attributes, 0)).items():
        ((name, values),) = as_attributes({name: given}, _count(given)).items()
        told = {"each": wire.encode_values(values)} if _is_list(given) else {"all": wire.encode_value(values[0])}
        fields["attributes"].append({"name": name, **told})
    return fields


def _is_list(values: Any) -> bool:
    """Whether they are one for each, and not one for all."""
    return not isinstance(values, str | int) and (isinstance(values, list | tuple) or np.ndim(values) > 0)


def _count(values: Any) -> int:
    return len(values) if _is_list(values) else 1


def _image_parts(batch: Any, most: int) -> Iterator[tuple[int, int, dict[str, Any]]]:
    if isinstance(batch, list):
        for first, images in picture_parts(batch, most, LIMITS.message_bytes - PART_BYTES):
            yield first, len(images), {"images": images}
        return
    size = max(1, min(most, PART_BYTES // max(1, batch[0].nbytes)))
    for first in range(0, len(batch), size):
        yield first, min(size, len(batch) - first), _tensor(batch[first : first + size])


def _tensor(array: Array) -> dict[str, Any]:
    wire.encode_tensor(array, tensor := pb.Tensor())
    return {"tensor": tensor}


def _labels(labels: Array) -> Any:
    return wire.encode_labels(labels.tolist(), is_text(labels))
