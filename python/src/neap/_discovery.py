"""Finding the cluster's coordinators and the user's token, by the rules of the `neap` command."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from . import _credential
from ._endpoint import Endpoint, parse_urls
from ._errors import ConfigError, Unreachable

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SYSTEM_SOCKET = "/run/neap/neap.sock"
SERVER_CONFIG = "/etc/neap/coordinator.toml"
LOGIN_NODE_SOCKET = "/run/neap-login-node/neap.sock"
LOGIN_NODE_CONFIG = "/etc/neap/login-node.toml"


@dataclass(frozen=True)
class Config:
    endpoints: list[Endpoint]
    token: str | None = field(default=None, repr=False)
    #: The file that the token is from.
    token_file: Path | None = None
    #: The socket that the token is from. Its tokens last minutes, so the client asks again.
    login_node: str | None = None


def discover(url: str | None, token: str | None) -> Config:
    """`url` and `token` stand for `NEAP_URL` and `NEAP_TOKEN`."""
    if url:
        # A token that was meant for one cluster must not be sent to another.
        return _or_vouched(Config(parse_urls(url, "url"), token))
    token = token or os.environ.get("NEAP_TOKEN") or None
    if url := os.environ.get("NEAP_URL"):
        return _or_vouched(Config(parse_urls(url, "NEAP_URL"), token))
    of_job = _credential.of_job()
    if of_job and not token:
        return _vouched(of_job)
    path = user_folder("XDG_CONFIG_HOME", ".config") / "client.toml"
    saved = _read_client_file(path)
    if "url" in saved:
        found = Config(parse_urls(saved["url"], f"the url in {path}"))
    elif of_job:
        found = _vouched(of_job)
    elif (login_node := _login_node_socket()) and not _is_server():
        found = _vouched(_credential.of_login_node(login_node), login_node)
    else:
        found = Config([Endpoint("unix", _local_socket())])
    if token:
        return Config(found.endpoints, token)
    return Config(found.endpoints, saved["token"], path) if "token" in saved else found


def user_folder(variable: str, under_home: str) -> Path:
    """Returns neap's folder under an XDG base directory."""
    base = Path(os.environ.get(variable, ""))
    return (base if base.is_absolute() else Path(os.path.expanduser("~"), under_home)) / "neap"


def _vouched(credential: _credential.Credential, login_node: str | None = None) -> Config:
    endpoints = [each for url in credential.urls for each in parse_urls(url, "the coordinator's url")]
    if not endpoints:
        raise ConfigError("the coordinator has no address for this host; set `url` in coordinator.toml")
    return Config(endpoints, credential.token, login_node=login_node)


def _or_vouched(named: Config) -> Config:
    """Uses a job's or a login node's credential if the URL names their cluster, and cannot work as it stands.

    A job inherits `NEAP_URL` from a host where it may have needed no token.
    """
    is_here = any(each.is_socket and os.path.exists(each.place) for each in named.endpoints)
    if is_here or (named.token and not all(each.is_socket for each in named.endpoints)):
        return named
    credential, login_node = _credential.of_job(), None
    if not credential and (login_node := _login_node_socket()):
        try:
            credential = _credential.of_login_node(login_node)
        except Unreachable:
            return named
    if not credential:
        return named
    vouched = _vouched(credential)
    own = vouched.endpoints + ([Endpoint("unix", credential.socket)] if credential.socket else [])
    return replace(vouched, login_node=login_node) if set(own) & set(named.endpoints) else named


def _read_client_file(path: Path) -> dict[str, str]:
    if not os.path.exists(path):
        return {}
    remedy = "it takes `url` and `token`, or run `neap login`"
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        saved: dict[str, str] = tomllib.loads(text)
    except OSError as error:
        raise ConfigError(f"cannot read {path} ({error.strerror}); {remedy}") from None
    except ValueError:
        # The parser's own message could quote the token.
        raise ConfigError(f"{path} is not valid TOML; {remedy}") from None
    if not all(key in ("url", "token") and isinstance(value, str) for key, value in saved.items()):
        raise ConfigError(f"{path} is not valid; {remedy}")
    return saved


def _login_node_socket() -> str | None:
    usual = LOGIN_NODE_SOCKET if os.path.exists(LOGIN_NODE_CONFIG) else None
    return os.environ.get("NEAP_LOGIN_NODE_SOCKET") or usual


def _is_server() -> bool:
    return os.path.exists(os.path.dirname(SYSTEM_SOCKET))


def _local_socket() -> str:
    own = str(user_folder("XDG_STATE_HOME", ".local/state") / "neap.sock")
    # systemd removes the socket's folder when the coordinator stops.
    is_stopped_server = not os.path.exists(own) and os.path.exists(SERVER_CONFIG)
    return SYSTEM_SOCKET if _is_server() or is_stopped_server else own
