"""The OpenAPI document. Routes read their own bodies, so FastAPI cannot derive it."""

import re
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from pydantic import TypeAdapter

from tokenloom_common import VERSION
from tokenloom_router.api.http.body import Json
from tokenloom_router.api.http.event_id import HEADER
from tokenloom_router.api.http.route import Route

_TEXT = {"type": "string"}


def document(routes: Sequence[Route], probes: Sequence[str]) -> Json:
    kinds = [kind for one in routes for kind in (one.body, one.reply, one.event, one.protocol.error_type) if kind]
    schemas, shared = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds], ref_template="#/components/schemas/{model}"
    )

    def content(json: Any, event: Any = None) -> Json:
        whole = {"application/json": {"schema": schemas[json, "validation"]}} if json else {}
        return whole | ({"text/event-stream": {"schema": _event(schemas[event, "validation"])}} if event else {})

    ready = {"200": {"description": "Ready"}, "503": {"description": "Not ready"}}
    paths = {path: {"get": {"tags": ["Probes"], "summary": "Readiness", "responses": ready}} for path in probes}
    for path, summary in ("/health/live", "Liveness"), ("/metrics", "Prometheus metrics"):
        paths[path] = {"get": {"tags": ["Probes"], "summary": summary, "responses": {"200": {"description": "OK"}}}}
    for route in routes:
        operation: Json = {"tags": [route.protocol.name], "summary": route.summary, "security": [{}, {"key": []}]}
        operation["responses"] = {"200": {"description": "OK", "content": content(route.reply, route.event)}} | {
            str(status): {"description": HTTPStatus(status).phrase, "content": content(route.protocol.error_type)}
            for status in sorted({*route.protocol.statuses.values(), HTTPStatus.FORBIDDEN.value})
        }
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
            for name in re.findall(r"\{(\w+)", route.path)
        ]
        if route.event:
            about = "Continues a stream after the event with this id. Send the same body."
            operation["parameters"].append({"name": HEADER, "in": "header", "description": about, "schema": _TEXT})
            operation["responses"]["204"] = {"description": "That event was the stream's last"}
        if route.body:
            operation["requestBody"] = {"required": True, "content": content(route.body)}
        paths.setdefault(route.path.replace(":path", ""), {})["post" if route.body else "get"] = operation
    about = "OpenAI's, Anthropic's, Cohere's, TGI's and TEI's protocols. "
    about += "A null field is unset, and an unknown one is refused by name."
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tokenloom", "version": VERSION, "description": about},
        "paths": paths,
        "components": {"schemas": shared["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _event(schema: Json) -> Json:
    """One server-sent event. Its data is JSON, but for the mark that ends OpenAI's streams."""
    data = {"type": "string", "contentMediaType": "application/json", "contentSchema": schema}
    fields = {"id": _TEXT, "data": {"anyOf": [data, {"const": "[DONE]"}]}}
    return {"type": "object", "required": ["data"], "properties": fields}
