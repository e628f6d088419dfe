"""Adds every admin route and alias to the app, behind the admin guard."""

from fastapi import FastAPI

from sluice.services.gateway.admin.adapters import AdapterRoutes
from sluice.services.gateway.admin.aliases.fastdeploy import FastDeployRoutes
from sluice.services.gateway.admin.aliases.server_info import ServerInfoRoutes
from sluice.services.gateway.admin.aliases.sglang import SglangRoutes
from sluice.services.gateway.admin.aliases.vllm import VllmRoutes
from sluice.services.gateway.admin.native import NativeRoutes
from sluice.services.gateway.admin.pushes.sglang import SglangPushRoutes
from sluice.services.gateway.admin.pushes.vllm import VllmPushRoutes
from sluice.services.gateway.admin.record import RecordRoutes
from sluice.services.gateway.auth import AdminGuard
from sluice.services.gateway.control.operations import Operator
from sluice.services.gateway.http.openapi import add_route
from sluice.services.gateway.record.record import Record
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.settings import Settings

FAMILIES = [
    NativeRoutes,
    VllmPushRoutes,
    SglangPushRoutes,
    VllmRoutes,
    SglangRoutes,
    FastDeployRoutes,
    AdapterRoutes,
]


def add_admin(
    app: FastAPI,
    operator: Operator,
    record: Record,
    model: ServedModel,
    settings: Settings,
    guard: AdminGuard,
) -> list[str]:
    """Add the admin routes, and return their paths."""
    routes = [route for family in FAMILIES for route in family(operator, settings).routes()]
    routes += ServerInfoRoutes(operator, settings, model).routes() + RecordRoutes(record).routes()
    for route in routes:
        handler = guard.around(route.handler)
        add_route(app, route.method, route.path, handler, body=route.body, reply=route.reply)
    return [route.path for route in routes]
