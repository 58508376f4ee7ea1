"""The best config for a shape."""

import math

from fastapi import APIRouter, Request, Response

from veritune.storage.dtypes import dtype_name
from veritune.storage.errors import InputError
from veritune.storage.formats import cells
from veritune.storage.values import Value, power, words
from veritune.tuner.service.api import schemas
from veritune.tuner.service.api.answers import answer, line, problem
from veritune.tuner.service.api.direct import Direct, query_of
from veritune.tuner.service.api.lookups import Lookups
from veritune.tuner.service.api.metrics import Metrics

_TEXT = {"type": "string"}
_VALUE = {"type": ["integer", "number", "boolean", "string"]}
# By hand, as FastAPI has no way to declare parameters whose names are the kernel's own.
_PARAMETERS = [
    {"name": "kernel", "in": "path", "required": True, "schema": _TEXT},
    {"name": "dtype", "in": "query", "schema": _TEXT, "description": "Such as bfloat16 or bf16."},
    {
        "name": "device",
        "in": "query",
        "schema": _TEXT,
        "description": "A model, such as H200; or cuda, or cpu.",
    },
    {
        "name": "shape",
        "in": "query",
        "style": "form",
        "explode": True,
        "schema": {"type": "object", "additionalProperties": _VALUE},
        "example": {"rows": 4096, "cols": 4096},
        "description": "A parameter for each size. Write shape.dtype for a size that is called dtype.",
    },
]


def router(lookups: Lookups, metrics: Metrics) -> APIRouter:
    routes = APIRouter(tags=["entries"], route_class=Direct)

    @routes.get(
        "/v1/best/{kernel:path}",
        operation_id="get_best",
        response_model=schemas.Best,
        responses={404: {"model": schemas.Problem, "description": "There is no entry for this shape."}},
        openapi_extra={"parameters": _PARAMETERS},
    )
    async def get_best(request: Request) -> Response:
        """The winning entry for a shape. Where several scopes match, it is the newest one's."""
        kernel = request.path_params["kernel"]
        shape, dtype, device = _question(request)
        winners = await lookups.best(kernel, shape, dtype, device)
        if not winners:
            metrics.misses.inc()
            asked = " ".join(filter(None, [words(shape), dtype and f"in {dtype}", device and f"on {device}"]))
            return problem(404, f"{kernel} has no entry for {asked or 'no sizes'}.")
        metrics.hits.inc()
        entry = winners[0]
        headline = line({"id": entry.id, **entry.scope.headline(), "scopes": len(winners)})
        return answer(b"%s,%s\n" % (headline[:-2], entry.body.strip()[1:]))  # The record is JSON already.

    return routes


def _question(request: Request) -> tuple[dict[str, Value], str | None, str | None]:
    given: dict[str, str] = {}
    for name, text in query_of(request):
        if name in given:
            raise InputError(f'"{name}" is given twice. A lookup takes one value for each size.')
        given[name] = text
    dtype, device = given.pop("dtype", None), given.pop("device", None)
    shape = {name.removeprefix("shape."): _size(name, text) for name, text in given.items()}
    return shape, dtype_name(dtype) if dtype else None, device or None


def _size(name: str, text: str) -> Value:
    if len(text) < 20 and text.isdecimal():
        return int(text)
    value = power(text) or cells.parse(text, ".")
    if not text or (isinstance(value, float) and not math.isfinite(value)):
        raise InputError(f'"{name}={text}" is not a size. Write name=value, as in rows=4096.')
    return value
