"""/v1/files and /v1/batches. Each call sees only what its own key made."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Generic, Literal, TypeVar
from urllib.parse import quote

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from sluice.services.gateway.batches import ids
from sluice.services.gateway.batches.batch_objects import BatchBody, BatchObject
from sluice.services.gateway.batches.batch_store import BatchStore
from sluice.services.gateway.batches.file_store import FileObject, FileStore
from sluice.services.gateway.batches.runner import SWEEP_GAP_SECONDS, BatchRunner
from sluice.services.gateway.batches.uploads import UploadForm, read_upload
from sluice.services.gateway.db.threads import SqlThreads
from sluice.services.gateway.http.body import read_body
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.openapi import MultipartForm
from sluice.services.gateway.http.routes import HttpRoute, json_reply, query
from sluice.services.gateway.tenants.account import owner_of

T = TypeVar("T", FileObject, BatchObject)
Purpose = Annotated[str, Meta(pattern=r"^[a-z_-]{0,32}$")]
MAX_UPLOADS = 32  # of one key at once, on one gateway. Further ones get 429
MAX_DOWNLOADS = 16  # likewise; further ones wait


class Page(Struct, Generic[T]):
    """One page of a list of files or batches."""

    object: Literal["list"]
    data: list[T]
    first_id: str | None
    last_id: str | None
    has_more: bool


class Deleted(Struct):
    """The reply to a file's deletion."""

    id: str
    object: Literal["file"]
    deleted: bool


class BatchRoutes:
    """The handlers of OpenAI's Files and Batch APIs."""

    def __init__(self, files: FileStore, batches: BatchStore, runner: BatchRunner) -> None:
        self._files = files
        self._batches = batches
        self._runner = runner
        self._sql = SqlThreads("files and batches", 2)
        self._uploads = SqlThreads("uploads", 2)
        self._uploading = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(MAX_UPLOADS)
        )
        self._storing = defaultdict[str, asyncio.Lock](asyncio.Lock)  # so keys take turns
        self._reading = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(MAX_DOWNLOADS)
        )

    def routes(self) -> list[HttpRoute]:
        return [
            HttpRoute("POST", "/v1/files", self.upload, MultipartForm(UploadForm), FileObject),
            HttpRoute("GET", "/v1/files", self.list_files, reply=Page[FileObject]),
            HttpRoute("GET", "/v1/files/{file_id}", self.file, reply=FileObject),
            HttpRoute("GET", "/v1/files/{file_id}/content", self.content, reply=str),
            HttpRoute("DELETE", "/v1/files/{file_id}", self.delete, reply=Deleted),
            HttpRoute("POST", "/v1/batches", self.create, BatchBody, BatchObject),
            HttpRoute("GET", "/v1/batches", self.list_batches, reply=Page[BatchObject]),
            HttpRoute("GET", "/v1/batches/{batch_id}", self.batch, reply=BatchObject),
            HttpRoute("POST", "/v1/batches/{batch_id}/cancel", self.cancel, reply=BatchObject),
        ]

    async def upload(self, request: Request) -> Response:
        """Store a file of requests, one JSON object a line."""
        if (places := self._uploading[owner := owner_of(request)]).locked():
            problem = f"This key has {MAX_UPLOADS} uploads under way, which is the most."
            raise ApiError(problem, status=429, code="too_many_uploads")
        async with places, read_upload(request) as upload, self._storing[owner]:
            details = upload.name, upload.source, upload.size, upload.seconds
            try:
                return json_reply(await self._uploads(self._files.add, owner, *details))
            except ApiError:
                self._runner.sweep_now.set()  # some of it may have been stored
                raise

    async def list_files(self, request: Request) -> Response:
        """List files, newest first. Takes `purpose`, `order`, `limit` and `after`."""
        limit = query(request, "limit", Annotated[int, Meta(ge=1, le=10_000)], 10_000)
        ascending = query(request, "order", Literal["asc", "desc"], "desc") == "asc"
        which = query(request, "purpose", Purpose, None), _after(request, ids.FILE)
        found = await self._sql(self._files.listed, owner_of(request), *which, limit + 1, ascending)
        return _page(found, limit)

    async def file(self, request: Request) -> Response:
        """Describe a file."""
        return json_reply(await self._file(request))

    async def content(self, request: Request) -> Response:
        """A file's bytes."""
        file = await self._file(request)
        # With its length stated, a file that is deleted meanwhile cannot pass for whole.
        headers = {"Content-Length": str(file.bytes), "X-Content-Type-Options": "nosniff"}
        headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{quote(file.filename, '')}"
        return StreamingResponse(
            self._pages(owner_of(request), file.id), 200, headers, "text/plain"
        )

    async def delete(self, request: Request) -> Response:
        """Erase a file. If a batch is running from it, the bytes go when that ends."""
        id = request.path_params["file_id"]
        await self._sql(self._files.delete, owner_of(request), id)
        while await self._sql(self._files.sweep, id):
            await asyncio.sleep(SWEEP_GAP_SECONDS)
        return json_reply(Deleted(id, "file", True))

    async def create(self, request: Request) -> Response:
        """Run a file's requests, behind all online ones."""
        body = await read_body(request, BatchBody)
        batch = await self._sql(self._batches.create, owner_of(request), body)
        self._runner.claim_now.set()
        return json_reply(batch)

    async def list_batches(self, request: Request) -> Response:
        """List batches, newest first. Takes `limit` and `after`."""
        limit = query(request, "limit", Annotated[int, Meta(ge=1, le=100)], 20)
        after = _after(request, ids.BATCH)
        found = await self._sql(self._batches.listed, owner_of(request), after, limit + 1)
        return _page(found, limit)

    async def batch(self, request: Request) -> Response:
        """A batch's status and progress."""
        id = request.path_params["batch_id"]
        return json_reply(await self._sql(self._batches.find, owner_of(request), id))

    async def cancel(self, request: Request) -> Response:
        """Stop a batch. The answers that it has are kept."""
        id = request.path_params["batch_id"]
        batch = await self._sql(self._batches.cancel, owner_of(request), id)
        self._runner.claim_now.set()
        return json_reply(batch)

    async def _file(self, request: Request) -> FileObject:
        return await self._sql(self._files.find, owner_of(request), request.path_params["file_id"])

    async def _pages(self, owner: str, id: str) -> AsyncIterator[bytes]:
        pages = self._files.pages(id)
        async with self._reading[owner]:
            while page := await self._sql(next, pages, b""):
                yield page


def _after(request: Request, prefix: str) -> str | None:
    if (after := request.query_params.get("after")) and not ids.is_id(after, prefix):
        raise ApiError("after must be an id from an earlier page.", "after")
    return after


def _page(found: Sequence[T], limit: int) -> Response:
    data = list(found[:limit])
    first, last = (data[0].id, data[-1].id) if data else (None, None)
    return json_reply(Page("list", data, first, last, has_more=len(found) > limit))
