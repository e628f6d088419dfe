"""FastDeploy's control routes. Its docs give their parameters, and only /v1/is_paused's reply."""

from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.admin.aliases.parameters import MemoryParameters, read_parameters
from sluice.services.gateway.admin.routes import AdminRoutes, memory_tags
from sluice.services.gateway.control import changes
from sluice.services.gateway.http.routes import HttpRoute, json_reply

SUCCESS = {"status": "success"}


class FastDeployRoutes(AdminRoutes):
    """The handlers of FastDeploy's control routes."""

    def routes(self) -> list[HttpRoute]:
        return [
            HttpRoute("POST", "/v1/pause", self.pause),
            HttpRoute("POST", "/v1/resume", self.resume),
            HttpRoute("GET", "/v1/is_paused", self.is_paused),
            HttpRoute("POST", "/v1/sleep", self.sleep),
            HttpRoute("POST", "/v1/wakeup", self.wakeup),
        ]

    async def pause(self, request: Request) -> Response:
        """FastDeploy's pause, which aborts."""
        await self.finish(changes.pause("abort"))
        return json_reply(SUCCESS)

    async def resume(self, request: Request) -> Response:
        """FastDeploy's resume."""
        await self.finish(changes.resume())
        return json_reply(SUCCESS)

    async def is_paused(self, request: Request) -> Response:
        """Whether generation is paused. In FastDeploy a sleep is a pause too."""
        control = await self.control()
        return json_reply({"is_paused": control.paused or bool(control.asleep)})

    async def sleep(self, request: Request) -> Response:
        """FastDeploy's sleep: ?tags=weight,kv_cache."""
        given = await read_parameters(request, MemoryParameters)
        await self.finish(changes.sleep(1, "abort", memory_tags(given.tag_list)))
        return json_reply(SUCCESS)

    async def wakeup(self, request: Request) -> Response:
        """FastDeploy's wake, which resumes too: ?tags=weight,kv_cache."""
        parts = memory_tags((await read_parameters(request, MemoryParameters)).tag_list)
        await self.finish(changes.wake(parts, then_resume=True))
        return json_reply(SUCCESS)
