"""Lists the routes that are also served under a workflow's name.

A generated client picks its types by the path, so each workflow needs paths of its own.
"""

from dataclasses import replace

from retoma_server.web.rest.routes import ROUTES

_METHODS = ("Start", "Execute", "Result", "Signal", "Update", "StartUpdate", "ReplyResult")

WORKFLOW_ROUTES = {
    route.method: replace(route, path="/workflows/{workflow}" + route.path)
    for route in ROUTES
    if route.method in _METHODS
}
