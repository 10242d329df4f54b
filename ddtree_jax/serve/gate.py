"""Checks of a request's host, API key, content type and size, before its body is parsed.

Any web page can make its visitor's browser send requests to localhost. Two checks stop that. A page
cannot send JSON's content type without a CORS permission, which this server never gives. And if it
points its own domain at localhost (DNS rebinding), that domain is in the `Host` header.
"""

import asyncio
import hmac
import ipaddress
import re

from fastapi import Request

from ddtree_jax.serve.errors import ApiError

CLIENT_TIMEOUT_SECONDS = 60
"""How long to wait for a client that has stopped sending or reading."""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_host(request: Request) -> None:
    host = re.sub(r":\d*$", "", request.headers.get("host", "")).strip("[]")
    if not is_loopback(host) and host != "0.0.0.0":
        raise ApiError(
            403, "with no --api-key, the server answers only as localhost; call it so, or give one"
        )


def check_key(request: Request, key: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    matches = hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
    if scheme.lower() != "bearer" or not matches:
        raise ApiError(
            401, "the API key is missing or wrong; send it as a Bearer token", "invalid_api_key"
        )


async def read_body(request: Request, most: int) -> bytes:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind != "application/json":
        raise ApiError(415, "the body must be JSON; send Content-Type: application/json")
    too_large = ApiError(413, f"the body is too large; send at most {most:,} bytes")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    content = bytearray()
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
            async for piece in request.stream():
                content += piece
                if len(content) > most:
                    raise too_large
    except TimeoutError:
        raise ApiError(
            408, f"the body took over {CLIENT_TIMEOUT_SECONDS} seconds to arrive; send it faster"
        ) from None
    return bytes(content)
