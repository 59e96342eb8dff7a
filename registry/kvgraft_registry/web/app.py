"""The console's routes, its sign-in, and what every reply has in common."""

import asyncio
import logging
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import jinja2
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from kvgraft import errors
from kvgraft.base import addresses, limits, units
from kvgraft.errors import Denied, InvalidInput, KvgraftError, Unauthenticated, Unreachable
from kvgraft.formats.reference import check_name
from kvgraft.rpc.calls import Right
from kvgraft_registry.base.access import OWNER
from kvgraft_registry.base.oidc.issuers import Issuers
from kvgraft_registry.base.settings import RegistrySettings
from kvgraft_registry.catalog.database import Database
from kvgraft_registry.web import artifact_page, code_flow, history, pages
from kvgraft_registry.web.commands import Commands
from kvgraft_registry.web.local_user import LocalClient, LocalUser
from kvgraft_registry.web.sessions import LINK_KEY, Sessions
from kvgraft_registry.web.visit import PERIODS, Visit

_log = logging.getLogger(__name__)

_HERE = Path(__file__).parent
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
}
_PAGES: dict[str, tuple[str, Callable[[Visit], dict[str, Any]]]] = {
    "/": ("overview", pages.overview),
    "/namespaces": ("namespaces", pages.namespaces),
    "/namespaces/{namespace}": ("overview", pages.overview),
    "/namespaces/{namespace}/tags": ("tags", pages.tags),
    "/namespaces/{namespace}/artifacts": ("artifacts", pages.artifact_list),
    "/namespaces/{namespace}/artifacts/{digest}": ("artifact", artifact_page.artifact),
    "/namespaces/{namespace}/signers": ("signers", pages.signer_list),
    "/namespaces/{namespace}/log": ("log", pages.log),
    "/namespaces/{namespace}/disputes": ("disputes", pages.disputes),
}
_WITH_STANDINGS = ("tags", "artifacts", "artifact")
_FAILURES = (
    (errors.Denied, 403, "Not allowed"),
    (errors.NotFound, 404, "Not found"),
    (errors.InvalidInput, 400, "Not understood"),
    (errors.RateLimited, 429, "Too many requests"),
    (errors.IntegrityError, 500, "Damaged"),
)
_FORM_BYTES = limits.TOKEN_LENGTH + 2048
_FORM_SECONDS = 10
_AT_ONCE = 2  # Pages share a process and its database connections with lookups.
_OWN_PATH = re.compile(r"/(namespaces[!-~]*|\?[!-~]*)?")


def _own_path(given: str) -> str:
    return given if _OWN_PATH.fullmatch(given) else "/"


def _href(request: Request, path: str, **parameters: object) -> str:
    """The address of another page, with the period that the visitor has chosen."""
    if request.query_params.get("days", "") in map(str, PERIODS):
        parameters["days"] = request.query_params["days"]
    return f"{path}?{urlencode(parameters)}" if parameters else path


def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(_HERE / "templates")
    made = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    made.filters.update(
        size=units.spell_size,
        number="{:,}".format,
        counted=history.spell_counted,
        seconds=history.spell_seconds,
        time=history.spell_time,
    )
    made.globals["periods"] = PERIODS
    return made


class Console:
    """The web application over one catalog."""

    def __init__(
        self,
        database: Database,
        settings: RegistrySettings,
        sessions: Sessions,
        issuers: Issuers,
        *,
        any_host: bool,
        user: LocalUser | None,
    ) -> None:
        """Set up the console.

        Without `any_host`, a request must name loopback. Otherwise any site could reach it by DNS.
        """
        self._database = database
        self._settings = settings
        self._sessions = sessions
        self._any_host = any_host
        self._user = user
        self._issuers = issuers
        self._templates = _templates()
        self._turn = threading.BoundedSemaphore(_AT_ONCE)

    def app(self) -> Starlette:
        routes = [
            *(Route(path, self._page(*page)) for path, page in _PAGES.items()),
            Route("/sign-in", self._sign_in, methods=["GET", "POST"]),
            Route("/sign-in/{issuer}", self._to_issuer),
            Route(code_flow.CALLBACK, self._from_issuer),
            Route("/sign-out", self._sign_out, methods=["POST"]),
            Mount("/static", StaticFiles(directory=_HERE / "static")),
        ]
        return Starlette(
            routes=routes,
            middleware=[Middleware(BaseHTTPMiddleware, dispatch=self._around)],
            exception_handlers={HTTPException: self._failed},
        )

    async def _around(self, request: Request, answer: RequestResponseEndpoint) -> Response:
        try:
            if not (self._any_host or addresses.is_loopback(addresses.split_host(request.url.netloc)[0])):
                raise Denied("without tokens, this console answers only at a loopback address")
            if request.method == "POST" and request.headers.get("sec-fetch-site") not in (
                None,
                "same-origin",
            ):
                raise Denied("this form was sent from another site")
            response = await answer(request)
        except Exception as error:
            response = self._failed(request, error)
        response.headers.update(_HEADERS)
        response.headers["Cache-Control"] = "no-cache" if "etag" in response.headers else "no-store"
        return response

    def _user_of(self, request: Request) -> LocalUser | None:
        """Return the local user, if the request is that person's own.

        Somebody else on this machine may have come with a token, and must see nothing of the home.
        """
        return self._user if getattr(request.state, "caller", None) is OWNER else None

    def _client(
        self, request: Request, page: str, namespace: str
    ) -> AbstractContextManager[LocalClient | None]:
        user = self._user_of(request)
        return user.client(namespace) if user and page in _WITH_STANDINGS else nullcontext()

    def _render(
        self, request: Request, name: str, variables: Mapping[str, Any], status: int = 200
    ) -> Response:
        def link(**changes: object) -> str:
            given = {**request.query_params, **changes}
            return "?" + urlencode({name: value for name, value in given.items() if value})

        caller = getattr(request.state, "caller", None)
        user = self._user_of(request)
        common = {
            "page": name,
            "link": link,
            "href": partial(_href, request),
            "commands": Commands(user.variables if user else {}),
            "is_local": self._user is not None,
            "caller": caller,
            "namespace": "",
            "given": request.query_params,
        }
        common["signed_in"] = self._sessions.cookie in request.cookies
        return HTMLResponse(
            self._templates.get_template(f"{name}.html").render(common | dict(variables)), status
        )

    def _failed(self, request: Request, error: Exception) -> Response:
        known = next(((status, title) for kind, status, title in _FAILURES if isinstance(error, kind)), None)
        problem = str(error)
        if isinstance(error, HTTPException):
            known = (error.status_code, error.detail.capitalize())
            problem = "the console has no such page, and only reads"
        elif not known:  # It may name the database, so only the operator sees it.
            _log.warning(
                "the console failed: %s", error, exc_info=None if isinstance(error, KvgraftError) else error
            )
            known = (503, "Unavailable")
            problem = "the registry cannot show this page now, and its log has the cause"
        status, title = known
        return self._render(request, "error", {"title": title, "problem": problem}, status)

    def _form(self, request: Request, following: str, problem: str = "") -> Response:
        response = self._render(
            request,
            "sign_in",
            {"following": following, "problem": problem, "issuers": self._issuers.for_people},
            401,
        )
        response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def _page(self, name: str, build: Callable[[Visit], dict[str, Any]]) -> Callable[[Request], Response]:
        def show(request: Request) -> Response:
            try:
                caller = self._sessions.caller(request)
            except Unauthenticated as error:
                has_cookie = self._sessions.cookie in request.cookies
                has_header = "authorization" in request.headers
                here = request.url.path + (f"?{request.url.query}" if request.url.query else "")
                form = self._form(request, here, str(error) if has_cookie or has_header else "")
                if has_cookie and not has_header:
                    self._sessions.drop_cookie(form)
                return form
            request.state.caller = caller
            if namespace := request.path_params.get("namespace", ""):
                caller.require(Right.READ, check_name(namespace, "namespace"))
            given = {**request.query_params, **request.path_params}
            with self._turn:
                with self._client(request, name, namespace) as client, self._database.read() as db:
                    visit = Visit(db, self._settings, caller, namespace, given, client)
                    pages.require_namespace(visit)
                    if name == "tags" and (digest := pages.digest_searched(visit)):
                        return RedirectResponse(
                            _href(request, f"/namespaces/{namespace}/artifacts/{digest}"), 303
                        )
                    variables = build(visit)
                return self._render(request, name, variables | {"namespace": namespace})

        return show

    async def _sign_in(self, request: Request) -> Response:
        body = b""
        try:
            async with asyncio.timeout(_FORM_SECONDS):  # A stalled form would hold a connection.
                async for piece in request.stream():
                    if len(body := body + piece) > _FORM_BYTES:
                        raise InvalidInput("that is too long to be a token")
        except TimeoutError:
            return Response("the form did not arrive in time", 408, {"connection": "close"})
        form = dict(parse_qsl(body.decode(errors="replace")))
        # A link may carry only the key that `kvgraft web` prints. A token would stay in logs and histories.
        key = request.query_params.get("key", "")
        token = form.get("token", "").strip() or (key if key.startswith(LINK_KEY) else "")
        return await run_in_threadpool(self._start_session, request, token, _own_path(form.get("next", "")))

    def _is_signed_in(self, request: Request) -> bool:
        if self._sessions.cookie not in request.cookies:
            return False
        try:
            self._sessions.caller(request)
        except Unauthenticated:
            return False
        return True

    def _start_session(self, request: Request, token: str, following: str) -> Response:
        response = RedirectResponse(following, 303)
        try:
            self._sessions.caller(request, token)
            self._sessions.keep(request, response, token)
        except Denied as error:
            # The Back button leads here, and the form would look as if the session had ended.
            if not token and self._is_signed_in(request):
                return response
            return self._form(request, following, str(error) if token else "")
        self._sessions.end(request)  # The browser drops that cookie, and so could never sign out of it.
        return response

    def _to_issuer(self, request: Request) -> Response:
        following = _own_path(request.query_params.get("next", ""))
        try:
            return code_flow.begin(request, self._issuers, self._sessions, following)
        except Unreachable as error:
            return self._form(request, following, str(error))

    def _from_issuer(self, request: Request) -> Response:
        try:
            return self._start_session(request, *code_flow.finish(request, self._issuers, self._sessions))
        except (Unauthenticated, Unreachable) as error:
            return self._form(request, "/", str(error))

    def _sign_out(self, request: Request) -> Response:
        # If this fails, the visitor sees an error and is still signed in, and so can try again.
        self._sessions.end(request)
        response = RedirectResponse("/", 303)
        self._sessions.drop_cookie(response)
        return response
