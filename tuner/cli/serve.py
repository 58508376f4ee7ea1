"""The commands that show a database on the web: `serve` over HTTP, and `report` as one HTML file."""

import gc
import importlib.util
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from veritune.storage import settings
from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError, InputError
from veritune.storage.selection import Selection
from veritune.storage.wording import listing
from veritune.tuner.cli.arguments import Db, DeviceFilter, Force, stored_name
from veritune.tuner.cli.output import say

_EXTRA = ("fastapi", "uvicorn", "httptools", "prometheus_client")  # What `veritune[serve]` installs.
# A locked file is soon free again, so a request waits for it. An outage of Redis is reported quickly.
_FILE_WAIT_S, _REDIS_WAIT_S = 10.0, 2.0


def serve(
    host: Annotated[
        str, Option(help="The address to listen on. Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on. 0 picks a free one.")] = 8470,
    db: Db = None,
    token: Annotated[
        str | None,
        Option(
            help="The token that allows writing. Other users can see this option in `ps`, so prefer "
            "--token-file. [default: VERITUNE_TOKEN]"
        ),
    ] = None,
    token_file: Annotated[Path | None, Option(help="A file that holds the token.")] = None,
    read_token: Annotated[
        str | None,
        Option(help="A token that allows only reading, and recording misses. [default: VERITUNE_READ_TOKEN]"),
    ] = None,
    read_token_file: Annotated[Path | None, Option(help="A file that holds the read token.")] = None,
) -> None:
    """Serve a database over HTTP, with an API and a web page.

    Other machines can use the server's URL as their VERITUNE_DB. Without a token, it is read-only.
    """
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise InputError(
            f"serve needs {listing(missing)}. In veritune's clone, run `pip install '.[serve]'`."
        )
    from veritune.tuner.service.api import server

    token = _token("--token", token, token_file, "VERITUNE_TOKEN", settings.token())
    read_token = _token(
        "--read-token", read_token, read_token_file, "VERITUNE_READ_TOKEN", settings.read_token()
    )
    if token is not None and token == read_token:
        raise InputError("The token and the read token are the same, so readers could write. Make another.")
    with server.listen(host, port, has_token=bool(token or read_token)) as listener:
        database, is_loopback = _open(db), server.is_loopback(listener)
        app = server.create_app(database, token, read_token=read_token, is_loopback=is_loopback)
        say(f"Serving {database.store.name} at {server.url_of(listener)}")
        if token is None:
            say("It is read-only. To allow writes, set VERITUNE_TOKEN, or give --token-file or --token.")
        if not is_loopback and any(len(each) < 16 for each in (token, read_token) if each):
            say("warning: A token of fewer than 16 characters can be guessed. Try `openssl rand -hex 32`.")
        server.run(app, listener)


def report(
    file: Annotated[str, Argument(metavar="FILE.html", help="The file to write.")],
    kernel: Annotated[str | None, Option(help="Only this kernel.")] = None,
    device: DeviceFilter = None,
    force: Force = False,
    db: Db = None,
) -> None:
    """Write an HTML page about what is in the database.

    It shows what is tuned, stale and missed, and how each search went.
    """
    from veritune.tuner.service.page.rendering import write_report

    gc.disable()  # The collector would walk all the records again and again while they are read.
    database = Database(db)
    selection = Selection(stored_name(kernel, database.indexes) if kernel else None, device or None)
    path = write_report(database, file, selection, force=force)
    say(f"Wrote {path}, the page of {database.store.name}{selection}.")


def _token(
    option: str, given: str | None, file: Path | None, variable: str, preset: str | None
) -> str | None:
    """Returns a token from its option or its file, else the `preset` value of its environment `variable`."""
    from veritune.storage.formats.files import decode
    from veritune.storage.stores.http import checked_token

    if file is None:
        text, source = (preset, variable) if given is None else (given, option)
        return None if text is None else checked_token(text.strip(), source)
    if given is not None:
        raise InputError(f"Give {option} or {option}-file, not both.")
    try:
        with file.expanduser().open("rb") as opened:
            return checked_token(decode(opened.read(4096)).strip(), f"{option}-file")
    except InputError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        # Leave the file's name out: it may be the token itself, given to the wrong option.
        cause = getattr(error, "strerror", "no such file")
        raise InputError(f"Cannot read {option}-file: {cause}.") from None


def _open(location: str | None) -> Database:
    """Opens the database to serve. A file must be readable at the start, but Redis may come up later."""
    from veritune.storage.stores.http import HttpStore

    database = Database(location, timeout=_FILE_WAIT_S)
    if isinstance(database.store, HttpStore):
        raise InputError(f"{database.store.name} is itself a server. Give --db a file or a Redis URL.")
    if not hasattr(database.store, "server"):
        database.store.read([])
        return database
    database = Database(location, timeout=_REDIS_WAIT_S)
    try:
        database.store.read([])
    except DatabaseError as error:
        say(f"warning: {error} Requests get a 503 until it is up.")
    return database
