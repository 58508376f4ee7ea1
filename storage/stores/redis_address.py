"""A Redis URL: its server, its credentials and its key prefix. Nothing that this says holds a password."""

import re
from typing import Any
from urllib.parse import parse_qsl, urlencode

import redis
from redis.backoff import ExponentialBackoff
from redis.retry import Retry

from veritune.storage.errors import DatabaseError, InputError, Outage
from veritune.storage.stores.urls import redact
from veritune.storage.wording import listing, suggestion

_PREFIX = re.compile(r"[\w.:{}/-]{1,200}")
_OUTAGES = (redis.ConnectionError, redis.TimeoutError, redis.ReadOnlyError, OSError)
_USUAL_OPTIONS = ("prefix", "ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


class Address:
    def __init__(self, url: str) -> None:
        self.name = redact(url)
        self._secrets: list[str] = []
        # Redis would take the start of such a password for the host, and name it in its errors.
        if any(mark in url.partition("://")[2].rpartition("@")[0] for mark in "/?#"):
            raise self._malformed()
        server, _, query = url.partition("?")
        number = server.partition("://")[2].partition("/")[2].strip("/")
        if number and not number.isdigit() and not server.lower().startswith("unix:"):
            # redis-py would take database 0 without a word.
            raise InputError(f"{self.name} must end in a database's number. For a name, write ?prefix=NAME.")
        self._options = dict(parse_qsl(query, keep_blank_values=True))
        self.prefix = self._options.pop("prefix", "veritune").removesuffix(":")
        if not _PREFIX.fullmatch(self.prefix):
            raise InputError(f"The prefix of {self.name} must be letters, digits and any of _ - . : / {{ }}.")
        self._url = f"{server}?{urlencode(self._options)}"

    def client(self, wait: float) -> Any:
        """It connects when it is first used."""
        try:
            client: Any = redis.Redis.from_url(self._url, socket_connect_timeout=wait, socket_timeout=wait)
            client.set_retry(Retry(ExponentialBackoff(), 1, (redis.ConnectionError,)))
            pool = client.connection_pool
            pool.connection_kwargs["decode_responses"] = False  # Records are bytes.
            pool.connection_class(**pool.connection_kwargs)  # refuses unknown options, without connecting
        except (ValueError, TypeError, redis.RedisError) as error:
            raise self._bad_option(str(error)) or self._malformed() from None
        where = [pool.connection_kwargs.get(part) for part in ("host", "path", "port", "db")]
        self.server = repr([*where[:2], int(where[2] or 6379), int(where[3] or 0), self.prefix])
        self._secrets = [
            value for name, value in pool.connection_kwargs.items() if "password" in name and value
        ]
        return client

    def failure(self, error: Exception, verb: str) -> DatabaseError:
        """Our error for one of redis-py's: an `Outage` if it may pass. `verb` is "read" or "written"."""
        cause = str(error)
        for secret in self._secrets:  # A server that does not know a command quotes its arguments.
            cause = re.sub(rf"(?<![\w.]){re.escape(secret)}(?![\w.])", "***", cause)
        cause = " ".join(cause.split()).rpartition("caused error: ")[2].rstrip(".")
        hint = ""
        if isinstance(error, redis.AuthenticationError):
            verb, hint = "opened", " Give the user and the password as in redis://user:password@host:6379."
        elif isinstance(error, redis.exceptions.NoPermissionError):
            hint = f" These credentials are read-only, or not for the keys {self.prefix}:*."
        elif isinstance(error, redis.ConnectionError | redis.TimeoutError):
            was_writing, verb = verb == "written", "reached"
            if "CERTIFICATE_VERIFY_FAILED" in cause:
                hint = " Name its authority's certificate, as in rediss://host:6379?ssl_ca_certs=ca.pem."
            elif re.search("reset by peer|closed by server|Broken pipe", cause):
                if was_writing:
                    hint = " A server does that to an import larger than its client-query-buffer-limit."
                elif self.name.startswith("redis:"):
                    hint = " If the server speaks TLS, write rediss://."
        may_pass = isinstance(error, _OUTAGES) and not isinstance(error, redis.AuthenticationError)
        kind = Outage if may_pass else DatabaseError
        return kind(f"The database {self.name} cannot be {verb}: {cause}.{hint}")

    def _bad_option(self, refusal: str) -> InputError | None:
        """redis-py quotes the name of an option that it refuses."""
        name = next(
            (name for name in self._options if re.search(f"['`]{re.escape(name)}['`]", refusal)), None
        )
        if name is None:
            return None
        if "Invalid value" in refusal:
            return InputError(f'The option "{name}" of {self.name} has a value that it cannot take.')
        if name.startswith("ssl_") and not self.name.startswith("rediss:"):
            return InputError(f'The option "{name}" of {self.name} is for TLS. Write rediss://.')
        hint = suggestion(name, _USUAL_OPTIONS) or f" The usual ones are {listing(_USUAL_OPTIONS)}."
        return InputError(f'{self.name} has the unknown option "{name}".{hint}')

    def _malformed(self) -> InputError:
        return InputError(
            f"{self.name} is not a Redis URL such as redis://user:password@host:6379/0. "
            "In a password, percent-encode / ? # [ and ]."
        )
