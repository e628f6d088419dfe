"""Gives pictures their tokens in a prompt, and makes an attachment of each of their tiles."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from sluice.services.gateway.http.errors import ApiError
from sluice.shared.protocol.attachments import Attachment


class PictureTile(NamedTuple):
    """A rectangle of RGB bytes that the tower encodes by itself."""

    digest: str
    grid: tuple[int, int]  # of its tokens
    data: bytes


@dataclass(frozen=True)
class Picture:
    """A picture as the model takes it."""

    tiles: list[PictureTile]
    tokens: list[int]  # all that stand for it: its tiles', and the markers around them
    pixels: int  # of its file

    @property
    def nbytes(self) -> int:
        return sum(len(tile.data) for tile in self.tiles)


def expand(prompt: list[int], pictures: list[Picture], image_token: int, field: str) -> list[int]:
    """Put each picture's tokens in place of one image token.

    A prompt from transformers' processor has them all already, and stays as it is.
    """
    found, whole = prompt.count(image_token), sum(one.tokens.count(image_token) for one in pictures)
    if found == whole != len(pictures):
        return prompt
    if found != len(pictures):
        raise ApiError(
            f"The prompt has the image token (id {image_token}) {found} times. It needs it once "
            f"for each of its {len(pictures)} images, or {whole} times, as the model's processor "
            "writes them. A chat template may leave out the images of some roles.",
            field,
            code="invalid_image",
        )
    expanded, start = [], 0
    for picture in pictures:
        at = prompt.index(image_token, start)
        expanded += prompt[start:at] + picture.tokens
        start = at + 1
    return expanded + prompt[start:]


def attach(
    prompt: list[int], pictures: list[Picture], image_token: int, field: str
) -> tuple[Attachment, ...]:
    """Find each tile's run of tokens in an expanded prompt."""
    attachments, end = [], 0
    for number, picture in enumerate(pictures, 1):
        for digest, grid, _ in picture.tiles:
            start, size = prompt.index(image_token, end), math.prod(grid)
            if prompt[start : (end := start + size)] != [image_token] * size:
                problem = f"Image {number} needs {size} image tokens in a row, from token {start}."
                raise ApiError(problem, field, code="invalid_image")
            attachments.append(Attachment("image", digest, start, end, size, grid))
    return tuple(attachments)
