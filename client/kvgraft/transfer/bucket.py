"""Moving bytes to and from a bucket by presigned URL. A URL is a secret: none reaches an error or a log.

Nothing here is final. What fails is tried again with a new URL, and in the end goes through the
registry instead. Only the bucket says whether a URL has expired, so this machine's clock does not matter.
"""

import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from kvgraft.base import parallel
from kvgraft.base.addresses import is_loopback
from kvgraft.base.background import Cancellation
from kvgraft.base.digest import Bytes
from kvgraft.config import environment
from kvgraft.formats import codec

if TYPE_CHECKING:
    import urllib3

ATTEMPTS = 5
_AVOID_SECONDS = 60
_ABOUT_THE_OBJECT = (404, 408, 409, 412, 429)
_QUERY = re.compile(r"\?\S*X-Amz-\S*")

_avoided_until: dict[str, float] = {}


def _without_signatures(record: logging.LogRecord) -> bool:
    record.msg, record.args = _QUERY.sub("?[signature]", record.getMessage()), None
    return True


@cache
def _pool(process: int, proxy: str) -> "urllib3.PoolManager":
    """One for each process, since a forked child must not share its parent's sockets."""
    import urllib3

    # At debug level urllib3 logs each request's whole URL.
    logging.getLogger("urllib3.connectionpool").addFilter(_without_signatures)
    options: dict[str, Any] = {
        "maxsize": parallel.MOST_THREADS,
        "timeout": urllib3.Timeout(connect=3, read=30),
        "retries": False,
        "ca_certs": environment.bucket_ca_cert(),
    }
    if not proxy:
        return urllib3.PoolManager(**options)
    parsed = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    headers = urllib3.make_headers(proxy_basic_auth=parsed.auth and unquote(parsed.auth))
    return urllib3.ProxyManager(parsed._replace(auth=None).url, proxy_headers=headers, **options)


def _request(method: str, url: str, **options: Any) -> Any:
    """Through the proxy that the environment names, if any. As for the registry, never for loopback."""
    from urllib.request import getproxies, proxy_bypass

    parts = urlsplit(url)
    proxy = "" if is_loopback(parts.hostname or "") else getproxies().get(parts.scheme, "")
    pool = _pool(os.getpid(), proxy if proxy and not proxy_bypass(parts.netloc) else "")
    return pool.request(method, url, redirect=False, **options)


def _avoid(url: str) -> None:
    _avoided_until[urlsplit(url).netloc] = time.monotonic() + _AVOID_SECONDS


def is_usable(url: str) -> bool:
    """False for no URL, and for a while for a bucket that this machine could not reach."""
    return url.startswith(("http://", "https://")) and time.monotonic() >= _avoided_until.get(
        urlsplit(url).netloc, 0
    )


@contextmanager
def _tolerating(url: str) -> Iterator[None]:
    from http.client import HTTPException

    from urllib3 import exceptions

    try:
        yield
    except (
        exceptions.ConnectTimeoutError,
        exceptions.SSLError,
        exceptions.LocationValueError,
        exceptions.ProxyError,
    ):
        _avoid(url)
    except (exceptions.HTTPError, HTTPException, OSError):
        pass


class Refusals:
    """Those of one chunk. The first may be of a URL that has expired. The second is of this machine."""

    def __init__(self) -> None:
        self._count = 0

    def note(self, url: str, status: int) -> None:
        self._count += 300 <= status < 500 and status not in _ABOUT_THE_OBJECT
        if self._count > 1:
            _avoid(url)


def put(url: str, headers: Mapping[str, str], stored: Bytes, refusals: Refusals | None = None) -> bool:
    with _tolerating(url):
        status = _request("PUT", url, body=stored.data, headers=dict(headers)).status
        (refusals or Refusals()).note(url, status)
        # 412: an earlier attempt arrived after all.
        return status in (200, 412)
    return False


def get(
    url: str, limit: int, cancellation: Cancellation | None = None, refusals: Refusals | None = None
) -> Bytes | None:
    """The object, or its first `limit` bytes."""
    with _tolerating(url):
        reply = _request("GET", url, preload_content=False, decode_content=False)
        (refusals or Refusals()).note(url, reply.status)
        try:
            if reply.status != 200 or reply.length_remaining is None:
                return None
            size = min(reply.length_remaining, limit)
            with (cancellation or Cancellation()).calling(reply.shutdown):
                stored = codec.as_bytes(reply.read(size))
            return stored if len(stored) == size else None
        finally:
            # A connection that was read to its end is back in the pool already, and stays open.
            reply.close()
            reply.release_conn()
    return None
