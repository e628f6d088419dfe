"""Reads a request's pictures beside the event loop, within limits, and remembers recent ones.

Each turn of a chat sends its pictures again, and so does each request of a rollout group.
"""

import asyncio
import dataclasses
import hashlib
import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from sluice.services.gateway.http import limits
from sluice.services.gateway.http.budgets import Claim
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.images.placement import Picture, PictureTile
from sluice.services.gateway.images.sources import PictureError, fetch, is_data_url, read_data_url
from sluice.services.gateway.inputs.sampling import too_long
from sluice.shared.grammar.fair_pool import FairPool
from sluice.shared.settings import Settings
from sluice.shared.vision.config import PictureLayout
from sluice.shared.vision.registry import TextOnlyError, read_vision

log = logging.getLogger(__name__)

T = TypeVar("T")

THREADS = 4
AT_ONCE = 4  # of one request's pictures
LARGE_PIXELS = 2**22  # the pool keeps a thread free of larger pictures
REMEMBERED_BYTES = 2**27
NO_PILLOW = "Images need the extra [vision]: pip install 'sluice-llm[vision]'."


@dataclasses.dataclass
class PictureBudget:
    """Whose pictures are being read, and what those of the request have taken so far."""

    tenant: str
    salt: str  # pictures are remembered within one, so that no caller can time another's
    claim: Claim
    field: str  # for errors
    context: float = math.inf  # the most tokens of one prompt
    tokens: int = 0
    pixels: int = 0
    nbytes: int = 0
    counted: set[bytes] = dataclasses.field(default_factory=set)  # the keys of its pictures
    pictures: dict[bytes, Picture] = dataclasses.field(default_factory=dict)  # those that are read

    def hold(self, nbytes: int) -> None:
        """Claim more of the gateway's memory, until the request ends."""
        self.claim.raise_to(self.claim.bytes + nbytes)

    def take(self, key: bytes, pixels: int, tokens: int, nbytes: int) -> None:
        """Count a picture in, before it is decoded. One that comes again adds only its tokens."""
        self.tokens += tokens
        if self.tokens >= self.context:
            raise too_long(int(self.context), f"{self.tokens} or more in images", self.field)
        if key in self.counted:
            return
        self.counted.add(key)
        self.pixels += pixels
        self.nbytes += nbytes
        for what, size, most in (
            ("pixels", self.pixels, limits.MAX_REQUEST_PIXELS),
            ("bytes once they are resized", self.nbytes, limits.MAX_RESIZED_BYTES),
        ):
            if size > most:
                problem = f"The request's images have over {most} {what}. Send fewer or smaller."
                raise ApiError(problem, self.field, code="invalid_image")
        self.hold(nbytes)


class PictureReader:
    """Turns URLs into the served model's pictures, or refuses them and says why."""

    def __init__(
        self, folder: Path, settings: Settings, encode: Callable[[str], list[int]]
    ) -> None:
        """`encode` tokenizes the markers around tiles."""
        self.refusal: str | None = None
        try:
            self.vision = read_vision(folder, settings)
            self._pillow: Any = import_module("sluice.services.gateway.images.decoding")
        except TextOnlyError as error:
            self.refusal = str(error)
        except ImportError:
            self.refusal = NO_PILLOW
            log.info("%s", NO_PILLOW)
        self._most, self._domains = settings.most_images, settings.allowed_media_domains
        self._encode = lru_cache(1024)(encode)
        self._threads = FairPool(THREADS, "image")
        self._recent: OrderedDict[bytes, Picture] = OrderedDict()  # oldest first
        self._recent_bytes = 0

    def check_count(self, urls: Sequence[str], field: str) -> None:
        """Refuse a prompt with more images than the server takes, which may be none."""
        if urls and self.refusal:
            problem = f"The request has an image. {self.refusal}"
            raise ApiError(problem, field, code="unsupported_parameter")
        if len(urls) > (most := self._most):
            problem = f"A prompt has {len(urls)} images, and --limit-mm-per-prompt allows {most}."
            raise ApiError(problem, field, code="invalid_image")

    async def read(self, urls: Sequence[str], budget: PictureBudget) -> list[Picture]:
        """Read one prompt's pictures. Raises ApiError."""
        self.check_count(urls, budget.field)
        pictures: list[Picture] = []
        budget.tokens = 0
        for first in range(0, len(urls), AT_ONCE):
            some = enumerate(urls[first : first + AT_ONCE], first + 1)
            tasks = [asyncio.create_task(self._numbered(*one, budget)) for one in some]
            try:
                pictures += await asyncio.gather(*tasks)
            finally:
                for task in tasks:  # or one could take memory after the request has ended
                    task.cancel()
        return pictures

    async def _numbered(self, number: int, url: str, budget: PictureBudget) -> Picture:
        try:
            if is_data_url(url):
                return await self._read(url, budget)
            return await self._read(await fetch(url, self._domains, budget.hold), budget)
        except PictureError as error:
            raise ApiError(f"Image {number} {error}", budget.field, code="invalid_image") from error

    async def _read(self, source: str | bytes, budget: PictureBudget) -> Picture:
        """Read a data URL, or a file's bytes."""
        key = await self._run(budget, 0, _key_of, budget.salt, source)
        if picture := budget.pictures.get(key) or self._recent.get(key):
            self._take(budget, key, picture.pixels, picture.nbytes)
        else:
            opened = await self._run(budget, 0, self._open, source)
            tiles = self._layout(opened).tiles  # turning it by its EXIF would hardly change these
            pixels = opened.width * opened.height
            self._take(budget, key, pixels, 3 * sum(map(math.prod, tiles)))
            picture = await self._run(budget, pixels, self._decode, key, opened)
        self._remember(key, picture)
        return budget.pictures.setdefault(key, picture)

    def _take(self, budget: PictureBudget, key: bytes, pixels: int, nbytes: int) -> None:
        budget.take(key, pixels, nbytes // (3 * self.vision.token_side**2), nbytes)

    async def _run(
        self, budget: PictureBudget, pixels: int, work: Callable[..., T], *arguments: Any
    ) -> T:
        """Run in a thread. Of a caller's work, what decodes nothing goes first."""
        cost, is_large = bool(pixels), pixels > LARGE_PIXELS
        job = self._threads.submit(partial(work, *arguments), budget.tenant, cost, large=is_large)
        return await asyncio.wrap_future(job)

    def _open(self, source: str | bytes) -> Any:
        return self._pillow.open_picture(
            read_data_url(source) if isinstance(source, str) else source
        )

    def _layout(self, image: Any) -> PictureLayout:
        try:
            return self.vision.layout(image.height, image.width)
        except ValueError as error:
            raise PictureError(f"does not suit this model: {error}.") from error

    def _decode(self, key: bytes, opened: Any) -> Picture:
        if picture := self._recent.get(key):  # another request's, which was ahead in the queue
            return picture
        vision, image = self.vision, self._pillow.decode(opened)
        layout = self._layout(image)
        tiles = []
        for size, data in zip(
            layout.tiles, self._pillow.cut(image, layout, vision.resample), strict=True
        ):
            grid = size[0] // vision.token_side, size[1] // vision.token_side
            tiles.append(PictureTile(_key_of(str(grid), data).hex(), grid, data))
        *before, after = (
            self._encode(markers) if isinstance(markers, str) else markers
            for markers in vision.markers(layout)
        )
        tokens: list[int] = []
        for markers, tile in zip(before, tiles, strict=True):
            tokens += [*markers, *[vision.image_token_id] * math.prod(tile.grid)]
        return Picture(tiles, [*tokens, *after], image.width * image.height)

    def _remember(self, key: bytes, picture: Picture) -> None:
        if key in self._recent:
            return self._recent.move_to_end(key)
        self._recent[key] = picture
        self._recent_bytes += picture.nbytes
        while self._recent_bytes > REMEMBERED_BYTES:
            self._recent_bytes -= self._recent.popitem(last=False)[1].nbytes


def _key_of(label: str, content: str | bytes) -> bytes:
    digest = hashlib.sha256(hashlib.sha256(label.encode()).digest())
    digest.update(content.encode() if isinstance(content, str) else content)
    return digest.digest()
