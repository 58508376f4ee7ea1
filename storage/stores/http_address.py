"""The URL of a `veritune serve`: its server, path and token. Nothing that this says holds the token."""

import re
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from veritune.storage import settings
from veritune.storage.errors import InputError
from veritune.storage.stores.urls import redact
from veritune.storage.wording import listing

TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


def checked_token(token: str, source: str) -> str:
    if not re.fullmatch("[!-~]{1,1024}", token):
        raise InputError(f"The token in {source} must be 1 to 1,024 ASCII characters, with no spaces.")
    return token


class Address:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            self.is_secure, self.host = parts.scheme == "https", parts.hostname or ""
            self.port = parts.port or (443 if self.is_secure else 80)
            self.host.encode("idna")
            self.path = quote(parts.path.rstrip("/"), safe="/%:+,=")
            # After a "/" in a token, its start would be taken for the host, and named in errors.
            if not re.fullmatch(r"[\w.:%-]+", self.host) or parts.fragment or "@" in parts.path + parts.query:
                raise ValueError
        except ValueError:
            raise InputError(
                f"{redact(url)} is not a server's URL such as https://:token@host:8470/path. "
                "In a token, percent-encode / ? # @ [ and ]."
            ) from None
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{self.path}"
        self.server = repr(["http", self.host, self.port, self.path])
        self.tls = dict(parse_qsl(parts.query.replace("+", "%2B"), keep_blank_values=True))
        given = self.tls.pop("token", None) or unquote(parts.password or parts.username or "")
        if not set(self.tls) <= set(TLS_OPTIONS if self.is_secure else ()):
            raise InputError(
                f"{self.name} has an unknown option after its ?. "
                f"There is token, and with https {listing(TLS_OPTIONS)}."
            )
        token = given or settings.token()
        self.token = token and checked_token(token, f"the URL {self.name}" if given else "VERITUNE_TOKEN")

    def without_token(self, text: str) -> str:
        """Whatever answers there may quote the request."""
        return re.sub(rf"(?<!\w){re.escape(self.token)}(?!\w)", "***", text) if self.token else text
