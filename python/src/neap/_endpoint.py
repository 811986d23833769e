"""A coordinator's address."""

from __future__ import annotations

from dataclasses import dataclass
from urllib.parse import urlsplit

from ._errors import ConfigError


@dataclass(frozen=True)
class Endpoint:
    scheme: str
    #: A host, or the path of a socket.
    place: str
    port: int = 0

    @property
    def is_socket(self) -> bool:
        return self.scheme == "unix"

    def __str__(self) -> str:
        if self.is_socket:
            return f"unix:{self.place}"
        host = f"[{self.place}]" if ":" in self.place else self.place
        return f"{self.scheme}://{host}:{self.port}"


def parse_urls(text: str, source: str) -> list[Endpoint]:
    """Parses URLs that are separated by commas. `source` says where they came from."""
    urls = [url.strip() for url in text.split(",")]
    # A single socket's path may contain a comma.
    if text.startswith("unix:") and not any(url.startswith("unix:") or "://" in url for url in urls[1:]):
        urls = [text]
    return [_parse(url, source) for url in urls]


def _parse(url: str, source: str) -> Endpoint:
    if url.startswith("unix:"):
        return Endpoint("unix", url.removeprefix("unix:"))
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname:
            return Endpoint(parts.scheme, parts.hostname, parts.port or (80 if parts.scheme == "http" else 443))
    except ValueError:
        pass
    raise ConfigError(f"{source} is not valid: {url!r} is neither unix:PATH nor https://HOST:PORT")
