"""Read a file of ids, telling its format and encoding from its contents."""

import codecs
import io
import json
import os
import re
import sys
from typing import Any

import numpy as np

from embzarr.errors import UsageError
from embzarr.tools.selection.id_lines import read_lines
from embzarr.tools.selection.id_list import IdList
from embzarr.tools.selection.id_text import IdTextError, bare, parse_id

STANDARD_INPUT = "-"

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a ZIP archive, such as .xlsx or .npz",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b"\x1f\x8b": "compressed with gzip",
}
_COMMENT_OR_FENCE = re.compile(r"^[ \t]*(#+([ \t].*)?|//.*|```[a-z]*[ \t]*)$", re.MULTILINE)
# Lines with no digit, then a bracket that does not merely enclose a title such as [Top users].
_BEFORE_JSON = re.compile(r"([^\d\[{\n]*\n)*+[ \t]*(?=\{|\[(?![A-Za-z][\w ]*\][ \t]*\n))")


def read_id_file(path: str, ids: IdList) -> None:
    source = "standard input" if path == STANDARD_INPUT else path
    before = len(ids)
    try:
        if path == STANDARD_INPUT:
            data = sys.stdin.buffer.read() if sys.stdin else b""
        else:
            with open(os.path.expanduser(path), "rb") as file:
                data = file.read()
        _read(data, ids, source)
    except OSError as error:
        raise UsageError(f"cannot read ids from {source}: {error.strerror or error}") from None
    except IdTextError as error:
        raise UsageError(f"{source}: {error}") from None
    if len(ids) == before:
        raise UsageError(f"{source} holds no ids")


def _read(data: bytes, ids: IdList, source: str) -> None:
    if data.startswith(b"\x93NUMPY"):
        return _read_npy(data, ids)
    for magic, what in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise IdTextError(f"the file is {what}; save the ids as text, CSV, JSON or .npy")
    text = _COMMENT_OR_FENCE.sub("", _decode(data))
    if title := _BEFORE_JSON.match(text):
        return _read_json("\n" * title[0].count("\n") + text[title.end() :], ids)  # keeps the line numbers
    return read_lines((line[0] for line in re.finditer(r"[^\n]*\n|[^\n]+", text)), ids, source)


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), None)
    if not encoding and b"\0" in data[:200]:
        encoding = "utf-16-be" if data[:200:2].count(0) > data[1:200:2].count(0) else "utf-16-le"
    try:
        # Digits are the same in every 8-bit encoding, so what is not UTF-8 can only spoil a title.
        text = data.decode(encoding) if encoding else data.decode("utf-8", "replace")
    except UnicodeDecodeError as error:
        raise IdTextError(f"the file is not valid {error.encoding} text at byte {error.start}") from None
    if "\0" in text:
        raise IdTextError("the file is not text; save the ids as text, CSV, JSON or .npy")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_npy(data: bytes, ids: IdList) -> None:
    file = io.BytesIO(data)
    try:
        values = np.load(file, allow_pickle=False)
    except Exception as error:  # NumPy's header parser lets several kinds through
        raise IdTextError(f"cannot read it as .npy: {error}") from None
    if file.read(1):
        raise IdTextError("more follows the first array; save all the ids as one")
    if sum(length > 1 for length in values.shape) > 1:
        raise IdTextError(f"the array has the shape {values.shape}; save just one column of ids")
    values = values.ravel()
    if values.dtype.kind == "f":
        exact = np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1)
        wrong, cause = ~exact | (values != np.floor(values)), "is not whole, or may have been rounded"
    elif values.dtype.kind in "iu":
        wrong, cause = values > 2**63 - 1, "does not fit a signed 64-bit integer"
    else:
        raise IdTextError(f"the array holds {values.dtype} values; save the ids as integers")
    if wrong.any():
        raise IdTextError(f"item {wrong.argmax() + 1}: the {values.dtype} {values[wrong.argmax()]} {cause}")
    ids.add_array(values)


def _read_json(text: str, ids: IdList) -> None:
    try:
        # Numbers stay text, so that they follow the same rules as in any other file.
        document = json.loads(
            text.rstrip("\x1a \n"), parse_int=str, parse_float=str, object_pairs_hook=_unique_members
        )
    except json.JSONDecodeError as error:
        if not (printed := re.fullmatch(r"\s*\[([^][{}]*)\]\s*", text)):
            raise IdTextError(f"line {error.lineno}: not valid JSON: {error.msg}") from None
        return ids.add_line(" ".join(printed[1].split()))  # a list as Python or NumPy prints it
    except RecursionError:
        raise IdTextError("the JSON is nested too deeply for a list of ids") from None
    if isinstance(document, dict):
        document = document["ids"] if "ids" in document else _only_value(document)
    if not isinstance(document, list):
        raise IdTextError('expected a JSON list of ids, or an object with one under "ids"')
    for number, item in enumerate(document, 1):
        try:
            if isinstance(item, dict) and isinstance(document[0], dict) and item.keys() != document[0].keys():
                raise IdTextError("it has other fields than the first item")
            value = _only_value(item) if isinstance(item, list | dict) else item
            ids.add(parse_id(bare(value) if isinstance(value, str) else json.dumps(value)))
        except IdTextError as error:
            raise IdTextError(f"item {number}: {error}") from None


def _unique_members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise IdTextError("a JSON object has the same key twice")
    return members


def _only_value(holder: list[Any] | dict[str, Any]) -> Any:
    if len(holder) != 1:
        raise IdTextError(f"there are {len(holder)} columns or fields; keep just the one with the ids")
    return next(iter(holder.values() if isinstance(holder, dict) else holder))
