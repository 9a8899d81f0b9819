"""What a request holds: its query string, and a picture, a form or JSON. Cost is judged before it is spent."""

import binascii
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl

import msgspec
import numpy as np
from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from nearvote.contract import LIMITS, Array, InvalidInputError, LimitError
from nearvote.server.http.messages import Images, Request, Tensor

Message = TypeVar("Message", bound=Request)

MOST_PARTS = 1 << 14
MOST_FIELDS = 1 << 12  # in a query string
_MOST_FORM_TEXT = 256 * MOST_PARTS  # in the parts' headers and in fields, which are far slower to read than files
_MOST_NUMBERS = LIMITS.message_bytes // 8
_BLOCK = 1 << 16  # bytes of numbers that are parsed at once, with every other thread waiting

# No picture begins so. Clients send all sorts of content types, and curl's is that of a form.
_JSON = re.compile(rb"(\xef\xbb\xbf)?\s{0,256}[{\[]")
_ROW_END = re.compile(rb"\]\s*,")
_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/")
_decode_numbers = msgspec.json.Decoder(list[float | list[float]]).decode


class Upload(NamedTuple):
    """The images of a request, and what else its body says."""

    images: Array | list[bytes]
    values: dict[str, Any] = {}  # from JSON  # noqa: RUF012
    texts: Sequence[tuple[str, str]] = ()  # from a form
    file_names: Sequence[str] = ()
    has_rows: bool = False  # an array that is surely a list of vectors


def parse_query(query: bytes, kind: type[Message]) -> Message:
    """The options in a query string."""
    if query.count(b"&") >= MOST_FIELDS:
        raise LimitError(f"A query string may have {MOST_FIELDS:,} fields at most.")
    try:
        return parse_fields(parse_qsl(query.decode(), keep_blank_values=True, errors="strict"), kind)
    except UnicodeDecodeError:
        raise InvalidInputError("The query string must be UTF-8, with percent signs for what is not ASCII.") from None


def parse_fields(texts: Iterable[tuple[str, str]], kind: type[Message]) -> Message:
    """Named texts, each read as the type that its field has."""
    fields: dict[str, Any] = {}
    lists = _lists_in(kind)
    for name, text in texts:
        if name not in kind.__struct_fields__:
            known = f"The options are {', '.join(kind.__struct_fields__)}." if kind.__struct_fields__ else ""
            raise InvalidInputError(f"There is no option {name!r:.60} here. {known}".strip())
        if name in lists:
            fields.setdefault(name, []).extend(text.split(",") if name == "ids" else [text])
        elif fields.setdefault(name, text) != text:
            raise InvalidInputError(f"The option {name} is given twice.")
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at `$.")
        name = re.split(r"\W", place)[0]
        cause = "Write NAME=VALUE" if "regex" in cause else cause.replace(", got `str`", "")
        raise InvalidInputError(f"The option {name} can't be {fields.get(name)!r:.100}. {cause}.") from None


@cache
def _lists_in(kind: type[Request]) -> set[str]:
    (schema,) = msgspec.json.schema(kind)["$defs"].values()
    return {name for name, field in schema["properties"].items() if field.get("type") == "array"}


def needs_parsing(body: bytes, content_type: bytes) -> bool:
    """Whether a body is a form or JSON, and not itself a picture."""
    if not body:
        raise InvalidInputError("The request has no body. Send a picture, a form with images, or JSON.")
    return bool(_JSON.match(body)) or (content_type[:10].lower() == b"multipart/" and b"--" in body[:4])


def parse_upload(body: bytes, content_type: bytes, kind: type[Images]) -> Upload:
    """The images in a form or in JSON."""
    if not _JSON.match(body):
        return _parse_form(body, content_type)
    values = parse_json(body, kind).given()
    if len(forms := [*values.keys() & _READERS]) != 1:
        raise InvalidInputError("The JSON must hold exactly one of images, vectors and tensor.")
    images = _READERS[forms[0]](values.pop(forms[0]))
    return Upload(images, values, has_rows=forms == ["vectors"] and images.ndim > 1)


# JSON


class _Vectors(msgspec.Struct):
    vectors: msgspec.Raw = msgspec.Raw()


def parse_json(body: bytes, kind: type[Message]) -> Message:
    """A JSON object. Its entries are counted first, since each takes tens of times more memory than text."""
    text = memoryview(body)[3:] if body.startswith(b"\xef\xbb\xbf") else body
    try:
        if len(body) > LIMITS.entries and (entries := _commas(body)) > LIMITS.entries:
            numbers = _commas(msgspec.json.decode(text, type=_Vectors).vectors) if issubclass(kind, Images) else 0
            if entries - numbers > LIMITS.entries:
                raise LimitError(f"The JSON holds more than {LIMITS.entries:,} values, besides vectors. Split it.")
        return msgspec.json.decode(text, type=kind)
    except RecursionError:
        raise InvalidInputError("The JSON is nested too deeply.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        fields = ", ".join(kind.__struct_fields__)
        raise InvalidInputError(f"The body must be a JSON object, of {fields}. {error!s:.300}.") from None


def _commas(text: Any) -> int:
    values = np.frombuffer(text, np.uint8)
    return sum(int(np.count_nonzero(values[at : at + _BLOCK] == ord(","))) for at in range(0, len(values), _BLOCK))


def _read_images(texts: list[str]) -> list[bytes]:
    LIMITS.check(len(texts), 1)
    pictures = []
    for row, text in enumerate(texts):
        texts[row] = ""  # so that the batch is not held twice
        try:
            pictures.append(b"".join(_from_base64(text)))
        except binascii.Error:
            message = "The image in {rows} is not in base64. Send a file's content: the server opens no path or URL."
            raise InvalidInputError.at(row, message) from None
    return pictures


def _from_base64(text: str) -> Iterator[bytes]:
    """A block at a time, in either alphabet, and with or without line breaks, padding or a data URL's start."""
    digits = b""
    for start in range(text.find(",") + 1 if text.startswith("data:") else 0, len(text), _BLOCK):
        digits += text[start : start + _BLOCK].encode().translate(_STANDARD_BASE64, b"\r\n=")
        if whole := len(digits) // 4 * 4:
            yield binascii.a2b_base64(digits[:whole], strict_mode=True)
            digits = digits[whole:]
    yield binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)


def _read_vectors(raw: msgspec.Raw) -> Array:
    text = memoryview(raw)
    if len(text) <= _BLOCK:
        return _read_numbers(text)
    if _commas(text) >= _MOST_NUMBERS:
        raise LimitError(f"The vectors hold more than {_MOST_NUMBERS:,} numbers in all. Split them.")
    blocks, start = list[Array](), 1
    while start < len(text):
        end, following = match.span() if (match := _ROW_END.search(text, start + _BLOCK)) else (-2, len(text))
        if _commas(rows := text[start : end + 1]) > LIMITS.entries:
            raise LimitError(f"A vector may have {LIMITS.entries:,} numbers at most. Send a tensor.")
        blocks.append(_read_numbers(b"".join((text[:1], rows, text[-1:]))))
        if blocks[-1].shape[1:] != blocks[0].shape[1:]:
            raise InvalidInputError("The vectors differ in length.")
        if blocks[0].ndim > 1:
            LIMITS.check(sum(map(len, blocks)), 1)
        start = following
    return np.concatenate(blocks)


def _read_numbers(text: bytes | memoryview) -> Array:
    try:
        numbers = _decode_numbers(text)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise InvalidInputError(
            "vectors must be a list of finite numbers, or a list of such lists. Send other shapes as a tensor."
        ) from None
    try:
        return np.array(numbers, np.float64)
    except ValueError:
        raise InvalidInputError("The vectors differ in length.") from None


def _read_tensor(tensor: Tensor) -> Array:
    dtype = np.dtype(tensor.type).newbyteorder("<")
    if not 0 < math.prod(tensor.shape[1:]) <= LIMITS.message_bytes:
        raise InvalidInputError(f"No image has the shape {tensor.shape[1:]}.")
    if (size := math.prod(tensor.shape) * dtype.itemsize) != len(tensor.data):
        raise InvalidInputError(
            f"A {tensor.type} tensor of shape {tensor.shape} has {size:,} bytes, and its data has {len(tensor.data):,}."
        )
    return np.ndarray(tensor.shape, dtype, tensor.data)


_READERS: dict[str, Any] = {"images": _read_images, "vectors": _read_vectors, "tensor": _read_tensor}


# Forms


def _parse_form(body: bytes, content_type: bytes) -> Upload:
    if not (boundary := parse_options_header(content_type[:256].decode("latin-1"))[1].get("boundary")):
        raise InvalidInputError("The form's Content-Type names no boundary. Leave that header to your HTTP client.")
    if body.count(f"\r\n--{boundary}".encode()) > MOST_PARTS:
        raise LimitError(f"A form may have {MOST_PARTS:,} parts at most. Split it, or send JSON.")
    images, file_names, texts = list[bytes](), list[str](), list[tuple[str, str]]()
    text_bytes, pieces = 0, list[bytes]()
    try:
        with PushMultipartParser(boundary) as parser:
            blocks = (body[start : start + _BLOCK] for start in range(0, len(body), _BLOCK))
            for event in chain.from_iterable(map(parser.parse, blocks)):
                if isinstance(event, MultipartSegment):
                    part, pieces = event, []
                    text_bytes += sum(len(name) + len(value) for name, value in part.headerlist)
                    if part.filename is not None and part.name != "images":
                        raise InvalidInputError(f"A form's files must be called images, not {part.name!r:.60}.")
                elif event:
                    pieces.append(event)
                    text_bytes += 0 if part.name == "images" else len(event)
                elif part.name == "images":
                    images.append(b"".join(pieces))
                    file_names.append("" if part.filename in (None, "blob") else part.filename)  # a Blob has none
                else:
                    texts.append((part.name or "", b"".join(pieces).decode()))
                if text_bytes > _MOST_FORM_TEXT:
                    raise LimitError(f"A form's headers and text may have {_MOST_FORM_TEXT:,} bytes at most. Split it.")
    except (MultipartError, UnicodeDecodeError) as error:
        raise InvalidInputError(f"The body is no valid multipart form in UTF-8. {error!s:.200}.") from None
    if not images:
        raise InvalidInputError("The form has no part called images.")
    return Upload(images, {}, texts, file_names)
