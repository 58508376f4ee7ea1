"""The keys of a job file, and errors that point at the one that is wrong."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from veritune.storage.errors import InputError
from veritune.storage.values import dtype_name
from veritune.storage.wording import listing, shown, suggestion
from veritune.tuner.jobs.options import Options

_ERRORS_SHOWN = 5
_OTHER_WORDS = {"name": "kernel", "database": "db", "workloads": "shapes", "budget": "trials"}
_WANTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "a string",
    "dict_type": "a table, such as { n = 64 }",
    "model_type": "a table",
    "list_type": "a list of tables, each under a line [[kernels]]",
}


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _shape(value: Any) -> Any:
    if not (value and isinstance(value, str | dict)):
        found = "it is empty" if value in ("", {}) else f"it is {shown(value)}"
        raise InputError(f"{found}. Give a table of sizes, such as {{ n = 64 }}, or a file's path.")
    return value


_Text = Annotated[str, Field(min_length=1)]
_Dtypes = Annotated[list[Annotated[str, AfterValidator(dtype_name)]], Field(min_length=1)]
_Shapes = Annotated[list[Annotated[Any, AfterValidator(_shape)]], Field(min_length=1)]


class Section(BaseModel):
    """A table under `[[kernels]]`. What it leaves out, it takes from the top of the file."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, str_strip_whitespace=True)

    kernel: _Text | None = None
    shapes: Annotated[_Shapes, BeforeValidator(listed)] = []
    sizes: dict[str, Any] = {}
    dtype: Annotated[_Dtypes, BeforeValidator(listed)] = []
    trials: int | None = None
    seconds: float | None = None
    timeout: float | None = None
    seed: int = 0
    cache: str = "cold"
    retune: bool = False
    exhaustive: bool = False

    @field_validator("trials", "seconds", "timeout", "seed", "cache")
    @classmethod
    def _as_tune_would(cls, value: Any, info: ValidationInfo) -> Any:
        Options(**{str(info.field_name): value})
        return value


class JobFile(Section):
    db: _Text | None = None
    device: _Text | None = None
    kernels: list[Section] = []


def validated(document: Mapping[str, Any], source: str) -> JobFile:
    try:
        return JobFile.model_validate(document)
    except ValidationError as failure:
        errors = [f"{_field(error['loc'])}: {_cause(error)}" for error in failure.errors()[:_ERRORS_SHOWN]]
        if failure.error_count() > _ERRORS_SHOWN:
            errors.append(f"And {failure.error_count() - _ERRORS_SHOWN} more.")
        # Not chained: pydantic's own message repeats the input, and with it any password.
        raise InputError(f"{source}: {' '.join(errors)}") from None


def _field(path: tuple[int | str, ...]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


def _cause(error: Mapping[str, Any]) -> str:
    kind, path = error["type"], error["loc"]
    if kind == "value_error":
        return str(error["ctx"]["error"])
    if kind == "extra_forbidden":
        return _unknown(str(path[-1]), list((Section if len(path) > 1 else JobFile).model_fields))
    if kind in ("too_short", "string_too_short"):
        return "it is empty."
    if path == ("kernel",) and isinstance(error["input"], list | dict):
        return "it must be one kernel's name. For several, put each under a line [[kernels]]."
    if kind in _WANTED:
        return f"it must be {_WANTED[kind]}, not {shown(error['input'])}."
    return f"{error['msg']}."


def _unknown(key: str, known: list[str]) -> str:
    word = _OTHER_WORDS.get(key.lower(), key.lower())
    if word in JobFile.model_fields and word not in known:
        return f"{word} is set for the whole job. Move it above the first [[kernels]]."
    return f"there is no such key.{suggestion(word, known) or f' The keys are {listing(known)}.'}"
