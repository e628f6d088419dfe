"""From a multipart body to a checked upload, spooled to a temporary file."""

import contextlib
import errno
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass
from typing import IO, Annotated, Literal

import msgspec
from msgspec import Meta, Struct, field
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from sluice.services.gateway.batches.batch_objects import Seconds
from sluice.services.gateway.db.disk_space import check_temporary_disk, disk_full
from sluice.services.gateway.http.body import check_encoding
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.limits import MAX_NAME_LENGTH

MAX_FILE_BYTES = 200 * 2**20
FORM_BYTES = 2**16  # for all of the body that is not the file
MAX_FIELDS = 16


class UploadForm(Struct):
    """The fields of a file's upload."""

    file: Annotated[str, Meta(extra_json_schema={"format": "binary"})]
    purpose: Literal["batch"]
    anchor: Literal["created_at"] = field(default="created_at", name="expires_after[anchor]")
    seconds: Seconds | None = field(default=None, name="expires_after[seconds]")


@dataclass
class Upload:
    """A checked upload, whose bytes are in a temporary file."""

    name: str
    source: IO[bytes]
    size: int
    seconds: int | None  # for which it is kept


@contextlib.asynccontextmanager
async def read_upload(request: Request) -> AsyncIterator[Upload]:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError("Send the fields `file` and `purpose` as multipart/form-data.", "file")
    check_encoding(request)
    _check_size(int(request.headers.get("content-length", 0)) - FORM_BYTES)
    parser = MultiPartParser(
        request.headers,
        _bounded(request),
        max_files=1,
        max_fields=MAX_FIELDS,
        max_part_size=FORM_BYTES,
    )
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise ApiError(f"The form cannot be read: {error}", "file") from error
    except ClientDisconnect as error:
        raise ApiError("The client closed the connection.") from error
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise disk_full() from error
        raise
    try:
        yield _checked(form)
    finally:
        await form.close()


async def _bounded(request: Request) -> AsyncGenerator[bytes, None]:
    size = -FORM_BYTES
    async for chunk in request.stream():
        _check_size(size := size + len(chunk))
        if size > MultiPartParser.spool_max_size:
            check_temporary_disk()
        yield chunk


def _checked(form: FormData) -> Upload:
    if not isinstance(file := form.get("file"), UploadFile):
        raise ApiError("The form has no file in its field `file`.", "file")
    if form.get("purpose") != "batch":
        raise ApiError('purpose must be "batch", the only use that files have here.', "purpose")
    _check_size(file.size or 0)
    name = file.filename or "upload"
    if len(name) > MAX_NAME_LENGTH or any(c < " " or "\ud800" <= c <= "\udfff" for c in name):
        problem = f"A file's name has up to {MAX_NAME_LENGTH} characters, and no control ones."
        raise ApiError(problem, "file")
    try:
        fields = msgspec.convert({**form, "file": name}, UploadForm, strict=False)
    except msgspec.ValidationError as error:
        raise ApiError(f"Invalid expires_after: {error}.", "expires_after") from error
    return Upload(name, file.file, file.size or 0, fields.seconds)


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        problem = f"The file is larger than the limit of {MAX_FILE_BYTES} bytes. Split it."
        raise ApiError(problem, "file", status=413, code="file_too_large")
