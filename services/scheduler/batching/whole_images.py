"""Chunks for a model that attends in both directions within an image: none may end inside one.

A chunk that would is stretched to the image's end, for which a step has `whole_image_tokens` beyond
its budget and a row has blocks beyond its window. If others have taken those, it stops before the
image, and the row is given the blocks before the next step.
"""

from sluice.services.scheduler.request import Request


def image_around(request: Request, position: int) -> tuple[int, int]:
    """The start and end of the image that a cut before `position` would split, or that position."""
    for one in request.attachments:
        if one.end is not None and one.start < position < one.end:
            return one.start, one.end
    return position, position


def next_stop(request: Request) -> int:
    """The nearest position at which a request's next chunk can end."""
    return image_around(request, request.planned + 1)[1]


def stretched(request: Request, tokens: int) -> int:
    """The length of the next chunk, if it is to have `tokens` and the rest of their last image."""
    return image_around(request, request.planned + tokens)[1] - request.planned


def shortened(request: Request, tokens: int) -> int:
    """The length of the longest next chunk that has at most `tokens`. It may be 0."""
    return max(image_around(request, request.planned + tokens)[0] - request.planned, 0)
