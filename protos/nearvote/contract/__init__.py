"""What both sides of the service share: query and result types, errors, limits and their wire form."""

from nearvote.contract.checks import whole_number
from nearvote.contract.classifier import Classifier, SearchOptions, VoteOptions
from nearvote.contract.errors import (
    ConflictError,
    DamagedIndexError,
    DatasetError,
    DeadlineError,
    InvalidInputError,
    LimitError,
    NearvoteError,
    NotFoundError,
    OverloadedError,
    StorageError,
    UnauthenticatedError,
    UnavailableError,
    UnsupportedError,
)
from nearvote.contract.forms import Form, as_rows
from nearvote.contract.limits import LIMITS, WIDE, Limits, check_memory
from nearvote.contract.queries import Batch, Picture, Queries, as_batch, columns_of, in_order, needs_form
from nearvote.contract.results import (
    Array,
    IndexInfo,
    Kind,
    Metric,
    Neighbors,
    Normalize,
    Ties,
    Votes,
    Weights,
)
from nearvote.contract.texts import is_text, text_array

__all__ = [
    "LIMITS",
    "WIDE",
    "Array",
    "Batch",
    "Classifier",
    "ConflictError",
    "DamagedIndexError",
    "DatasetError",
    "DeadlineError",
    "Form",
    "IndexInfo",
    "InvalidInputError",
    "Kind",
    "LimitError",
    "Limits",
    "Metric",
    "NearvoteError",
    "Neighbors",
    "Normalize",
    "NotFoundError",
    "OverloadedError",
    "Picture",
    "Queries",
    "SearchOptions",
    "StorageError",
    "Ties",
    "UnauthenticatedError",
    "UnavailableError",
    "UnsupportedError",
    "VoteOptions",
    "Votes",
    "Weights",
    "as_batch",
    "as_rows",
    "check_memory",
    "columns_of",
    "in_order",
    "is_text",
    "needs_form",
    "text_array",
    "whole_number",
]
