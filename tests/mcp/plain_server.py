"""A server with sessions and no SDK, so that a test can have it send anything."""

import contextlib
import uuid

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tests.support.web import serving_app


def text(said):
    return {"result": {"content": [{"type": "text", "text": said}]}}


def error(code, message, **more):
    return {"error": {"code": code, "message": message, **more}}


def with_status(status, message):
    return lambda id: JSONResponse({"jsonrpc": "2.0", "id": id, **message}, status)


class PlainServer:
    def __init__(self):
        self.pages = {None: {"tools": [{"name": "act", "inputSchema": {"type": "object"}}]}}
        self.replies = []
        """For the next calls: a `Response`, or the body of a JSON-RPC one."""
        self.calls = []
        self.sessions = set()
        self.lost_status = 404
        self.lost_names_id = False
        self.pong = with_status(200, {"result": {}})
        self.token = None
        self.issued = 0

    def offer(self, *names, **schema):
        tools = [{"name": name, "inputSchema": {"type": "object", **schema}} for name in names]
        self.pages = {None: {"tools": tools}}

    @contextlib.asynccontextmanager
    async def running(self):
        routes = [
            Route("/mcp", self._mcp, methods=["POST"]),
            Route("/token", self._token, methods=["POST"]),
            Route("/.well-known/{name:path}", self._metadata),
        ]
        async with serving_app(Starlette(routes=routes)) as self.origin:
            self.url = f"{self.origin}/mcp"
            yield self

    async def _metadata(self, request):
        if "protected-resource" in request.path_params["name"]:
            return JSONResponse({"resource": self.url, "authorization_servers": [self.origin]})
        return JSONResponse(
            {
                "issuer": self.origin,
                "authorization_endpoint": f"{self.origin}/authorize",
                "token_endpoint": f"{self.origin}/token",
                "response_types_supported": ["code"],
                "grant_types_supported": ["client_credentials"],
            }
        )

    async def _token(self, request):
        self.issued += 1
        self.token = uuid.uuid4().hex
        return JSONResponse({"access_token": self.token, "token_type": "Bearer"})

    async def _mcp(self, request):
        if self.token and request.headers.get("authorization") != f"Bearer {self.token}":
            challenge = 'Bearer error="invalid_token", error_description="It has expired"'
            return Response(status_code=401, headers={"WWW-Authenticate": challenge})
        body = await request.json()

        def reply(message, status=200, **headers):
            return JSONResponse(
                {"jsonrpc": "2.0", "id": body.get("id"), **message}, status, headers
            )

        if body.get("method") == "initialize":
            self.sessions.add(session := uuid.uuid4().hex)
            result = {
                "protocolVersion": "2025-11-25",
                "capabilities": {"tools": {}} if self.pages else {},
                "serverInfo": {"name": "plain", "version": "1"},
            }
            return reply({"result": result}, **{"mcp-session-id": session})
        if request.headers.get("mcp-session-id") not in self.sessions:
            unnamed = {} if self.lost_names_id else {"id": None}
            return reply(error(-32000, "No valid session") | unnamed, self.lost_status)
        if not body.keys() >= {"id", "method"}:
            return Response(status_code=202)
        if body["method"] == "tools/list" and self.pages:
            return reply({"result": self.pages[body.get("params", {}).get("cursor")]})
        if body["method"] == "ping":
            return self.pong(body["id"])
        if body["method"] != "tools/call":
            return reply(error(-32601, "No such method"))
        self.calls.append(body["params"])
        answer = self.replies.pop(0) if self.replies else text("done")
        answer = answer(body["id"]) if not isinstance(answer, dict | Response) else answer
        return answer if isinstance(answer, Response) else reply(answer)
