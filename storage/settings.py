"""Every environment variable that veritune reads, and the folders that it uses."""

import contextlib
import functools
import os
import re
import threading
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path

from veritune.storage.errors import InputError


def _read(name: str) -> str | None:
    value = raw_variable(name.encode())
    return (os.fsdecode(value).strip() or None) if value else None


def default_database() -> Path:
    """The SQLite file that is used when no database is named."""
    from platformdirs import user_data_path

    return user_data_path("veritune") / "veritune.db"


def log_folder() -> Path:
    """Where a job's child processes write their logs."""
    from platformdirs import user_log_path

    return user_log_path("veritune")


def sources_folder() -> Path:
    """Where jobs note the source that they ran, so that lists can say what has been edited since."""
    from platformdirs import user_state_path

    return user_state_path("veritune") / "sources"


def budgets_folder() -> Path:
    """Where a program with a tuning budget notes the keys that it left over, for its next run."""
    return sources_folder().with_name("budgets")


def copies_folder() -> Path:
    """Where this machine keeps its copies of what it has read from servers."""
    from platformdirs import user_cache_path

    return user_cache_path("veritune") / "copies"


def records_misses() -> bool:
    """Whether calls that find no entry are counted in the database."""
    return (_read("VERITUNE_RECORD_MISSES") or "1").lower() not in ("0", "false", "off", "no")


# Any variable, with its name and its value as bytes, so that a cached launch can notice a change. It goes to
# the dict inside os.environ, because `os.environ.get` alone would take half of a lookup's time.
raw_variable = getattr(os.environ, "_data", os.environb).get
on_miss_as_set = functools.partial(raw_variable, b"VERITUNE_ON_MISS")


def variables_like(pattern: re.Pattern[str]) -> list[str]:
    """The values of the variables whose names match."""
    return [os.environ[name] for name in os.environ if pattern.fullmatch(name)]


def database() -> str | None:
    return _read("VERITUNE_DB")


def token() -> str | None:
    return _read("VERITUNE_TOKEN")


def read_token() -> str | None:
    return _read("VERITUNE_READ_TOKEN")


def buckets() -> str | None:
    return _read("VERITUNE_BUCKETS")


def on_miss() -> str:
    """What a call does when it finds no entry: "warn", "default" or "error"."""
    policy = (_read("VERITUNE_ON_MISS") or "warn").lower()
    if policy not in ("warn", "default", "error"):
        raise InputError(f'VERITUNE_ON_MISS is "{policy}". Use warn, default or error.')
    return policy


def refresh() -> float:
    """The seconds between background refreshes, or 0 for none."""
    text = _read("VERITUNE_REFRESH") or "0"
    try:
        return refresh_interval(float(text), "VERITUNE_REFRESH")
    except ValueError:
        return refresh_interval(text, "VERITUNE_REFRESH")


def refresh_interval(seconds: object, what: str) -> float:
    """Checks the seconds between background refreshes. Errors call them `what`."""
    if (
        isinstance(seconds, bool)
        or not isinstance(seconds, Real)
        or not 0 <= float(seconds) <= threading.TIMEOUT_MAX
    ):
        raise InputError(f"{what} is {seconds!r}. Give a number of seconds, such as 60, or 0 for never.")
    return float(seconds)


def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter. These are the spellings that Triton accepts."""
    return (_read("TRITON_INTERPRET") or "").lower() in ("1", "true", "on", "yes", "y")


def visible_gpus(*, is_amd: bool = False) -> tuple[str, str | None]:
    """The variable that hides GPUs from a process, and its value. Empty hides all, and None hides none."""
    name = "HIP_VISIBLE_DEVICES" if is_amd and "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    return name, os.environ.get(name)


def cuda_home() -> str | None:
    """The CUDA toolkit that torch and TileLang are told to use, if any."""
    return _read("CUDA_HOME") or _read("CUDA_PATH")


def environment_with(changes: Mapping[str, str]) -> dict[str, str]:
    """This process's environment with some changes, for a process that it starts."""
    return {**os.environ, **changes}


def current_test() -> str | None:
    """The test that pytest is running in this process, if any."""
    return (_read("PYTEST_CURRENT_TEST") or "").rpartition(" ")[0] or None


def run_instructions() -> str | None:
    """What `veritune run` asks of this process, as JSON. None if the process is not part of such a run."""
    return _read("VERITUNE_RUN")


# For a job's children. A kernel may call another there, on shapes that are no real misses.
CHILD_ENVIRONMENT = {"VERITUNE_CHILD": "1", "VERITUNE_RECORD_MISSES": "0"}


@contextlib.contextmanager
def as_child() -> Iterator[None]:
    """Within it, this process and those that it starts count as a job's children."""
    os.environ["VERITUNE_CHILD"] = "1"
    try:
        yield
    finally:
        del os.environ["VERITUNE_CHILD"]


def is_child() -> bool:
    """Whether this process is one of a job's children, or was started by one."""
    return bool(_read("VERITUNE_CHILD"))
