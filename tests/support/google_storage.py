"""A mock of the part of Google Cloud Storage's XML API that embzarr uses, after Google's reference for it.

https://cloud.google.com/storage/docs/xml-api/overview
"""

import contextlib
import hashlib
import http.server
import re
import threading
import time
import uuid
from datetime import UTC, datetime
from email.utils import format_datetime
from types import SimpleNamespace
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from benchmarks.servers import BUCKET

PAGE, LEAST_PART = 1000, 5 * 2**20
objects, _uploads, _lock = {}, {}, threading.Lock()


class Object(NamedTuple):
    data: bytes
    generation: int
    """The microsecond at which it was made."""
    etag: str

    @classmethod
    def of(cls, data):
        return cls(data, time.time_ns() // 1000, f'"{hashlib.md5(data).hexdigest()}"')

    @property
    def modified(self):
        return datetime.fromtimestamp(self.generation / 1e6, UTC)

    @property
    def headers(self):
        modified = format_datetime(self.modified, usegmt=True)
        return {"ETag": self.etag, "Last-Modified": modified, "x-goog-generation": self.generation}


def element(name, *children, **fields):
    inner = "".join(f"<{field}>{escape(str(value))}</{field}>" for field, value in fields.items())
    return f"<{name}>{inner}{''.join(children)}</{name}>"


def refusal(status, code):
    return status, element("Error", Code=code).encode(), {}


def list_objects(query):
    prefix, delimiter, after = (query.get(name, "") for name in ("prefix", "delimiter", "continuation-token"))
    found = {}
    for name in sorted(name for name in objects if name.startswith(prefix)):
        folder, is_below, _ = name[len(prefix) :].partition(delimiter or "\0")
        found[prefix + folder + is_below] = None if is_below else objects[name]
    names = [name for name in found if name > after]
    page = names[: min(PAGE, int(query.get("max-keys", PAGE)))]
    items = [
        element(
            "Contents", Key=name, Size=len(each.data), LastModified=each.modified.isoformat(), ETag=each.etag
        )
        for name in page
        if (each := found[name])
    ]
    items += [element("CommonPrefixes", Prefix=name) for name in page if not found[name]]
    more = {"NextContinuationToken": page[-1]} if len(names) > len(page) else {}
    return 200, element("ListBucketResult", *items, IsTruncated=str(bool(more)).lower(), **more).encode(), {}


def get_object(name, headers):
    if name not in objects:
        return refusal(404, "NoSuchKey")
    found = objects[name]
    if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", ""))):
        return 200, found.data, found.headers
    first, size = int(wanted[1]), len(found.data)
    if first >= size:
        return refusal(416, "InvalidRange")
    last = min(int(wanted[2] or size), size - 1)
    return (
        206,
        found.data[first : last + 1],
        found.headers | {"Content-Range": f"bytes {first}-{last}/{size}"},
    )


def put_object(name, headers, data):
    """The generation 0 stands for no object."""
    generation = objects[name].generation if name in objects else 0
    if int(headers.get("x-goog-if-generation-match", generation)) != generation:
        return refusal(412, "PreconditionFailed")
    objects[name] = Object.of(data)
    return 200, b"", objects[name].headers


def continue_upload(method, name, query, body):
    if (parts := _uploads.get(query["uploadId"])) is None:
        return refusal(404, "NoSuchUpload")
    if method == "PUT":
        parts[query["partNumber"]] = part = Object.of(body)
        return 200, b"", {"ETag": part.etag}
    if method == "DELETE":
        del _uploads[query["uploadId"]]
        return 204, b"", {}
    listed = [(each.findtext("PartNumber"), each.findtext("ETag")) for each in ElementTree.fromstring(body)]
    if any(number not in parts or parts[number].etag != etag for number, etag in listed):
        return refusal(400, "InvalidPart")
    pieces = [parts[number].data for number, _ in listed]
    if any(len(piece) < LEAST_PART for piece in pieces[:-1]):
        return refusal(400, "InvalidArgument")
    objects[name] = Object.of(b"".join(pieces))
    del _uploads[query["uploadId"]]
    return (
        200,
        element("CompleteMultipartUploadResult", ETag=objects[name].etag).encode(),
        objects[name].headers,
    )


def answer(method, url, headers, body):
    bucket, _, name = map(unquote, url.path[1:].partition("/"))
    query = dict(parse_qsl(url.query, keep_blank_values=True))
    if bucket != BUCKET:
        return refusal(404, "NoSuchBucket")
    if not name:
        return list_objects(query)
    if "uploads" in query:
        _uploads[upload := uuid.uuid4().hex] = {}
        return 200, element("InitiateMultipartUploadResult", Key=name, UploadId=upload).encode(), {}
    if "uploadId" in query:
        return continue_upload(method, name, query, body)
    if method == "DELETE":
        return (204, b"", {}) if objects.pop(name, None) else refusal(404, "NoSuchKey")
    return put_object(name, headers, body) if method == "PUT" else get_object(name, headers)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with _lock:
            status, data, headers = answer(self.command, urlsplit(self.path), self.headers, body)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256


@contextlib.contextmanager
def serving(folder):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield SimpleNamespace(port=server.server_port)
        server.shutdown()
