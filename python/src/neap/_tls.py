"""Verifying a coordinator's certificate: against the authority that the token pins, or else the system's roots."""

from __future__ import annotations

import hashlib
import socket
import ssl
import sys
from typing import Any

from ._endpoint import Endpoint

PIN_BYTES = 20
# A pin names one certificate for good, so what was found for it never goes stale.
_pinned: dict[str, ssl.SSLContext] = {}


def pin_in(token: str | None) -> str | None:
    """A token is `neap_SECRET` or `neap_SECRET_PIN`."""
    parts = (token or "").strip().split("_", 2)
    return parts[2] if len(parts) == 3 and parts[0] == "neap" else None


def connect(endpoint: Endpoint, pin: str | None, timeout: float) -> ssl.SSLSocket:
    """Raises `ssl.SSLError` unless the chain, the name and the dates pass the standard checks."""
    if pin is None:
        context = _new_context()
        context.load_default_certs()
    elif pin in _pinned:
        context = _pinned[pin]
    else:
        context = _new_context()
        # The pinned authority need not be a root.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.load_verify_locations(cadata=_fetch_authority(endpoint, pin, timeout))
        _pinned[pin] = context
    return _handshake(context, endpoint, timeout)


def _new_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.hostname_checks_common_name = False
    return context


def _handshake(context: ssl.SSLContext, endpoint: Endpoint, timeout: float) -> ssl.SSLSocket:
    with socket.create_connection((endpoint.place, endpoint.port), timeout) as stream:
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return context.wrap_socket(stream, server_hostname=endpoint.place)


def _fetch_authority(endpoint: Endpoint, pin: str, timeout: float) -> bytes:
    """Python cannot choose a root during a handshake, so this connection only reads the chain, and carries no data."""
    context = _new_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with _handshake(context, endpoint, timeout) as stream:
        for certificate in _chain_of(stream)[1:]:
            if hashlib.sha256(certificate).digest()[:PIN_BYTES].hex() == pin:
                return certificate
    raise ssl.SSLCertVerificationError(ssl.SSL_ERROR_SSL, "its certificate is not from the token's authority")


def _chain_of(stream: Any) -> list[bytes]:
    if sys.version_info >= (3, 13):
        return list(stream.get_unverified_chain())
    # The method has been there since 3.10, and became public in 3.13.
    return [ssl.PEM_cert_to_DER_cert(each.public_bytes()) for each in stream._sslobj.get_unverified_chain() or []]
