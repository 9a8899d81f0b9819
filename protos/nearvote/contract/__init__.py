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
from nearvote.contract.limits import LIMITS, Limits
from nearvote.contract.queries import Batch, Picture, Queries, as_batch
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

__all__ = [
    "LIMITS",
    "Array",
    "Batch",
    "Classifier",
    "ConflictError",
    "DamagedIndexError",
    "DatasetError",
    "DeadlineError",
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
    "whole_number",
]
