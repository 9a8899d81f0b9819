"""The type of everything that travels. Requests are checked against these, and `/openapi.json` is made from them."""

from typing import Annotated, Any, Literal, TypeAlias, get_type_hints

from msgspec import UNSET, Meta, Raw, Struct, UnsetType, defstruct

from nearvote.contract import IndexInfo, Limits, Ties, Weights

MOST_TOP = 100


def _about(description: str, **bounds: Any) -> Meta:
    return Meta(description=description, **bounds)


Integer: TypeAlias = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
Value: TypeAlias = Integer | str
Values: TypeAlias = Value | list[Value]
Pairs: TypeAlias = list[Annotated[str, Meta(pattern="^[^=]+=")]]

_IDS, _NAMES = _about("The references, by id."), _about("The references, by name.")
_CLASSES = _about("Only the references of these classes.")
_LABELS = _about("One label for all, or one for each.")
_NEW_NAMES = _about("A name for each. An image that the index holds under its name is not added again.")
_OLD, _NEW = _about("The classes' labels."), _about("What each becomes. A class that exists is merged with it.")

Timeout: TypeAlias = Annotated[float, _about("The seconds to wait, once the body is in.", gt=0, le=86400)]
K: TypeAlias = Annotated[int, _about("The number of neighbours.", ge=1, le=(1 << 31) - 1)]
Recall: TypeAlias = Annotated[float, _about("The share of the true neighbours to find. 1 is exact.", gt=0, le=1)]
Weighting: TypeAlias = Annotated[Weights, _about("How much each neighbour's vote counts.")]
TieBreak: TypeAlias = Annotated[Ties, _about("Which class wins a tie.")]
Balance: TypeAlias = Annotated[bool, _about("Whether to correct for the sizes of the classes.")]
Distance: TypeAlias = Annotated[float, _about("The distance beyond which an image is not `known`.", ge=0)]
Reject: TypeAlias = Annotated[
    float, _about("Sets `max_distance` so that this share of ordinary images is not `known`. 0 is off.", ge=0, lt=1)
]
Where: TypeAlias = Annotated[
    Pairs, _about("NAME=VALUE. Only the references in which each attribute named has one of the values given for it.")
]


class Request(Struct, forbid_unknown_fields=True):
    """What a caller sends. A misspelt field is an error."""

    def given(self) -> dict[str, Any]:
        """The fields that the caller set."""
        return {name: value for name in self.__struct_fields__ if (value := getattr(self, name)) is not UNSET}


# Query strings. A list is given by repeating its name.


class TimedQuery(Request):
    timeout: Timeout | UnsetType = UNSET


class SearchQuery(TimedQuery):
    k: K | UnsetType = UNSET
    recall: Recall | UnsetType = UNSET
    nprobe: Annotated[int, _about("The cells to read, in an ivf index.", ge=1, le=(1 << 31) - 1)] | UnsetType = UNSET
    classes: Annotated[list[str], _CLASSES] | UnsetType = UNSET
    where: Where | UnsetType = UNSET


class ClassifyQuery(SearchQuery):
    weights: Weighting | UnsetType = UNSET
    ties: TieBreak | UnsetType = UNSET
    balance: Balance | UnsetType = UNSET
    max_distance: Distance | UnsetType = UNSET
    top: Annotated[int, _about("How many of the likeliest labels to list.", ge=1, le=MOST_TOP)] = 3


class AddForm(Request):
    labels: Annotated[list[str], _LABELS] | UnsetType = UNSET
    names: Annotated[list[str], _NEW_NAMES] | UnsetType = UNSET
    attributes: Annotated[Pairs, _about("NAME=VALUE, once for all the images or once for each.")] | UnsetType = UNSET


class AddQuery(AddForm):
    timeout: Timeout | UnsetType = UNSET


class ReferencesQuery(TimedQuery):
    ids: Annotated[list[Integer], _IDS] | UnsetType = UNSET
    names: Annotated[list[str], _NAMES] | UnsetType = UNSET


class RemoveQuery(ReferencesQuery):
    classes: Annotated[list[str], _CLASSES] | UnsetType = UNSET
    where: Where | UnsetType = UNSET


class RelabelQuery(ReferencesQuery):
    labels: Annotated[list[str], _LABELS] | UnsetType = UNSET


class RenameQuery(TimedQuery):
    old: Annotated[list[str], _OLD] | UnsetType = UNSET
    new: Annotated[list[str], _NEW] | UnsetType = UNSET


class SetQuery(TimedQuery):
    k: K | UnsetType = UNSET
    recall: Recall | UnsetType = UNSET
    weights: Weighting | UnsetType = UNSET
    ties: TieBreak | UnsetType = UNSET
    balance: Balance | UnsetType = UNSET
    max_distance: Distance | UnsetType = UNSET
    reject: Reject | UnsetType = UNSET


# JSON bodies

_NUMBERS = {"type": "array", "items": {"type": "number"}}
_VECTORS = {"anyOf": [{"type": "array", "items": _NUMBERS}, _NUMBERS]}


class Tensor(Request):
    """Pixels or vectors as raw values, which is far quicker to read than `vectors`."""

    data: Annotated[bytes, _about("The values, little-endian and row after row.")]
    shape: Annotated[list[Annotated[int, Meta(ge=0, le=1 << 26)]], _about("Of one image, or of a batch.", max_length=4)]
    type: Literal["uint8", "uint16", "float16", "float32", "float64"]


class Images(Request):
    """One image or a batch. Give exactly one of `images`, `vectors` and `tensor`."""

    images: Annotated[list[str], _about("Picture files, in base64 or as data URLs.")] | UnsetType = UNSET
    # Left as text here: millions of numbers are read a block at a time.
    vectors: Annotated[Raw, _about("One vector or a list of them.", extra_json_schema=_VECTORS)] = UNSET  # type: ignore[assignment]
    tensor: Tensor | UnsetType = UNSET


class Addition(Images):
    """New references. Give exactly one of `images`, `vectors` and `tensor`."""

    labels: Annotated[Values, _LABELS] | UnsetType = UNSET
    names: Annotated[list[str], _NEW_NAMES] | UnsetType = UNSET
    attributes: (
        Annotated[dict[str, Value | list[Value | None]], _about("By name, one value for all or one for each.")]
        | UnsetType
    ) = UNSET


class _References(Request):
    ids: Annotated[list[Integer], _IDS] | UnsetType = UNSET
    names: Annotated[list[str], _NAMES] | UnsetType = UNSET


class Removal(_References):
    """The references to remove: those listed, or those that match a filter."""

    classes: Annotated[Values, _CLASSES] | UnsetType = UNSET
    where: Annotated[dict[str, Values], _about("By attribute, the values that match.")] | UnsetType = UNSET


class Relabelling(_References):
    """New labels for references."""

    labels: Annotated[Values, _LABELS] | UnsetType = UNSET


class Renaming(Request):
    """New labels for classes."""

    old: Annotated[Values, _OLD]
    new: Annotated[Values, _NEW]


class Defaults(Request):
    """New stored defaults. What is left out stays as it is."""

    k: K | UnsetType = UNSET
    recall: Recall | UnsetType = UNSET
    weights: Weighting | UnsetType = UNSET
    ties: TieBreak | UnsetType = UNSET
    balance: Balance | UnsetType = UNSET
    max_distance: Distance | UnsetType = UNSET
    reject: Reject | UnsetType = UNSET


# Replies. Those that come by the million hold no cycle, so the collector can leave them alone.

Label: TypeAlias = int | str
Version: TypeAlias = Annotated[str, _about("The version of the index that answered.")]
Confidence: TypeAlias = Annotated[float, _about("The calibrated chance that the label is right.")]


class Neighbor(Struct, gc=False):
    """A reference near the query."""

    id: int
    distance: float
    label: Label
    name: Annotated[str, _about("Empty if it has none. Absent if no reference has one.")] | UnsetType = UNSET
    attributes: Annotated[dict[str, Label], _about("Absent if no reference has any.")] | UnsetType = UNSET


class Candidate(Struct, gc=False):
    """One of the likeliest labels."""

    label: Label
    confidence: Confidence


class Matches(Struct, gc=False):
    """One query's nearest references, ordered by distance and then by id."""

    neighbors: list[Neighbor]


class Vote(Struct, gc=False):
    """One query's label, and the evidence for it."""

    label: Label
    confidence: Confidence
    known: Annotated[bool, _about("False if even the nearest reference lies beyond `max_distance`.")]
    top: Annotated[list[Candidate], _about("The likeliest labels, with `label` first.")]
    neighbors: Annotated[list[Neighbor], _about("Ordered by distance and then by id.")]


class Searched(Struct):
    """A result for each query, in their order."""

    version: Version
    results: list[Matches]


class Classified(Struct):
    """A result for each query, in their order."""

    version: Version
    results: list[Vote]


class Changed(Struct):
    """What a write did. It is on disk, and every later read sees it."""

    version: Annotated[str, _about("A version of the index that holds the change.")]
    count: Annotated[int, _about("The number of references in that version.")]
    ids: Annotated[list[int], _about("The references that were added, removed or relabelled.")]


# `IndexInfo`'s own fields, so that a new one needs no line here.
Description: Any = defstruct(
    "Description",
    [("name", str), *(get_type_hints(IndexInfo) | {"classes": list[Label], "choices": dict[str, Any]}).items()],
    namespace={"__doc__": IndexInfo.__doc__},
)


class Listing(Struct):
    """What the server holds and takes."""

    indexes: list[Description]
    limits: Limits
    writable: Annotated[bool, _about("Whether this caller may write.")]


class Health(Struct):
    """The server can answer."""

    status: Literal["SERVING"]


class Error(Struct):
    """What went wrong."""

    reason: Annotated[str, _about("A stable name for the kind of error, the same as over gRPC.")]
    message: Annotated[str, _about("The cause and any remedy, for people.")]
    rows: Annotated[list[int], _about("The images at fault, counted from 0, if the error is about some of them.")]


class Failure(Struct):
    """The body of every reply whose status is 400 or more."""

    error: Error
