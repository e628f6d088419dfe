"""An alias's parameters, which the peers take from the query or from the body.

Both count here. One that was ignored would leave its default, such as aborting every request.
"""

from msgspec import Struct, structs
from starlette.requests import Request

from sluice.services.gateway.http.body import BodyT, read_body
from sluice.services.gateway.http.routes import query


class MemoryParameters(Struct):
    """Which memory to give back or to take. No tags means all of it."""

    tags: list[str] | str = []

    @property
    def tag_list(self) -> list[str]:
        return [self.tags] if isinstance(self.tags, str) else self.tags


async def read_parameters(request: Request, kind: type[BodyT]) -> BodyT:
    """Read the body as `kind`, and then any of its optional fields that the query has."""
    parameters, given = await read_body(request, kind), request.query_params
    for field in structs.fields(kind):
        if field.name in given and not field.required:
            is_list = field.default_factory is list
            value = (
                given.getlist(field.name) if is_list else query(request, field.name, field.type, 0)
            )
            setattr(parameters, field.name, value)
    return parameters
