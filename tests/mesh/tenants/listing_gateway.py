"""`sluice`, but it writes down its app's routes as it starts to serve: all, hidden ones too."""

import gc
import json
import os
from pathlib import Path

import uvicorn
from starlette.applications import Starlette

from sluice.services.cli.main import main


def routes_of(routes, prefix=""):
    for route in routes:
        if inner := getattr(route, "routes", None):
            yield from routes_of(inner, prefix + route.path)
        else:  # a mounted app has no methods of its own, and takes any
            for method in getattr(route, "methods", None) or ("GET", "POST"):
                yield method, prefix + route.path_format


def run(server, *arguments, run=uvicorn.Server.run):
    gc.unfreeze()
    (app,) = (thing for thing in gc.get_objects() if issubclass(type(thing), Starlette))
    Path(os.environ["ROUTES_FILE"]).write_text(json.dumps(sorted(routes_of(app.routes))))
    run(server, *arguments)


uvicorn.Server.run = run
main()
