"""The commands `login`, `logout`, `whoami` and `token`."""

import getpass
import os
import sys
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import kvgraft
from kvgraft.base import text, units
from kvgraft.config import endpoints
from kvgraft.config.home import Home
from kvgraft.connection.connection import Connection
from kvgraft.errors import InvalidInput, NotFound, Unauthenticated
from kvgraft.rpc.service import Service, pages
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_cli.common import options, output
from kvgraft_cli.trust import signers

tokens = Typer(help="Tokens for a shared registry.", no_args_is_help=True)

Url = Annotated[str, Argument(metavar="URL", help="grpcs://host:port, or grpc://host:port without TLS.")]


def _facts(token: pb.Token) -> dict[str, Any]:
    return {
        "id": token.id,
        "owner": token.owner,
        "grants": dict(sorted(token.grants.items())),
        "expires_at": datetime.fromtimestamp(token.expires_at, UTC) if token.expires_at else None,
        "revoked": token.revoked,
        "made_by": token.made_by,
    }


def _rights(token: pb.Token) -> str:
    grants = sorted(token.grants.items())
    return ", ".join(f"{right} {'everywhere' if name == '*' else f'in {name}'}" for name, right in grants)


def _expiry(token: pb.Token) -> str:
    if token.revoked or 0 < token.expires_at < time.time():
        return "revoked" if token.revoked else "expired"
    return output.when(token.expires_at) if token.expires_at else "never"


def _identity(connection: Connection) -> tuple[dict[str, Any], str]:
    token = connection.service.call(pb.WhoAmIRequest(), pb.WhoAmIResponse).token
    key = connection.home.signing_key().id
    facts = {
        "registry": connection.service.address,
        "namespace": connection.namespace,
        "key": key,
        **_facts(token),
    }
    rows = [("registry", facts["registry"]), ("namespace", connection.namespace), ("owner", token.owner)]
    rows += [("rights", _rights(token)), ("key", key)]
    if token.id:
        rows += [("token", token.id), ("expires", _expiry(token))]
    return facts, output.table(rows)


def _read_token() -> str:
    if sys.stdin.isatty():
        return getpass.getpass("Token: ")
    token = text.decode(text.read_stream(sys.stdin.buffer, "the token"), "the token").strip()
    if not token:
        raise InvalidInput("standard input has no token")
    return token


def _needs_a_token(endpoint: endpoints.Endpoint) -> bool:
    with closing(endpoint.open()) as service:
        try:
            service.call(pb.WhoAmIRequest(), pb.WhoAmIResponse)
        except Unauthenticated:
            return True
    return False


def login(
    url: Url,
    token_stdin: Annotated[bool, Option("--token-stdin", help="Read the token from standard input.")] = False,
    namespace: options.Namespace = None,
    ca_cert: Annotated[Path | None, Option(help="The PEM certificate to trust for this registry.")] = None,
    yes: signers.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Check a token, use that registry from now on, and offer to trust its signers."""
    if "://" not in endpoints.normalise(url):
        raise InvalidInput("login takes a registry's URL, such as grpcs://host:port")
    home = Home()
    endpoint = endpoints.choose(home, url, _read_token() if token_stdin else "", namespace, ca_cert)
    if not endpoint.token and _needs_a_token(endpoint):
        if not sys.stdin.isatty():
            raise Unauthenticated("the registry needs a token: pipe it in, and pass --token-stdin")
        endpoint = endpoints.choose(home, url, _read_token(), namespace, ca_cert)
    with closing(endpoint.open()) as service:
        grants = service.call(pb.WhoAmIRequest(), pb.WhoAmIResponse).token.grants
        usable = {"*", endpoint.namespace} & {*grants}
        connection = Connection(service, home, endpoint.namespace if usable or namespace else min(grants))
        facts, shown = _identity(connection)
        endpoints.remember(
            home, endpoint.address, endpoints.Login(endpoint.token, connection.namespace, endpoint.ca_cert)
        )
        if {"*", connection.namespace} & {*grants}:
            facts |= signers.offer_keys(connection, yes)
    for variable, ours in (("KVGRAFT_REGISTRY", url), ("KVGRAFT_TOKEN", endpoint.token)):
        if (os.environ.get(variable) or ours) != ours:
            output.note(f"warning: {variable} is set, and comes before this login")
    output.report(as_json, facts, shown)


def logout(
    url: Annotated[str | None, Argument(metavar="URL", help="Default: the current registry.")] = None,
    as_json: options.Json = False,
) -> None:
    """Forget a registry's token, and go back to the embedded registry."""
    home = Home()
    known = endpoints.logins(home)
    address = endpoints.normalise(url) if url else known.current
    if address not in known.registries:
        raise NotFound(f"this machine is not logged in to {address or 'a registry'}")
    endpoints.remember(home, address, None)
    output.report(as_json, {"registry": address}, f"Logged out of {address}")


def whoami(as_json: options.Json = False) -> None:
    """Show the current registry, and this machine's rights there."""
    with kvgraft.connect() as registry:
        output.report(as_json, *_identity(registry._connection))


def _service(database: str | None) -> "closing[Service]":
    """With a database, the catalog itself: that is how the first token is made."""
    if database is None:
        return closing(kvgraft.connect()._connection.service)
    from kvgraft_registry.embedded import EmbeddedService

    return closing(EmbeddedService(Home().path, database=database))


def _right(word: str) -> Any:
    return Option(
        f"--{word}", metavar="NAMESPACE", help=f"May {word} there. '*' is every namespace. Can be repeated."
    )


@tokens.command()
def create(
    owner: Annotated[str, Argument(help="Whose token it is. The log shows this name.")],
    read: Annotated[list[str] | None, _right("read")] = None,
    write: Annotated[list[str] | None, _right("write")] = None,
    admin: Annotated[list[str] | None, _right("admin")] = None,
    expires: Annotated[str, Option(help="A time such as 30d, or never.")] = "90d",
    database: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Create a token, and print it. It cannot be shown again."""
    rights = {"read": read, "write": write, "admin": admin}
    grants = {name: word for word, names in rights.items() for name in names or ()}
    lifetime = 0 if expires == "never" else units.duration(expires, "--expires").total_seconds()
    if not lifetime and expires != "never":
        raise InvalidInput("--expires must be above zero, or never")
    with _service(database) as service:
        request = pb.CreateTokenRequest(owner=owner, grants=grants, lifetime_seconds=lifetime)
        reply = service.call(request, pb.CreateTokenResponse)
    token = reply.token
    output.note(
        f"Token {token.id} for {owner} on {service.address}: {_rights(token)}. Expires: {_expiry(token)}."
    )
    output.report(as_json, _facts(token) | {"token": reply.secret}, reply.secret)


@tokens.command("list")
def list_tokens(database: options.Database = None, as_json: options.Json = False) -> None:
    """List the tokens that you manage."""
    with _service(database) as service:
        found = [
            token
            for page in pages(service, pb.ListTokensRequest(), pb.ListTokensResponse)
            for token in page.tokens
        ]
    rows = [
        ("ID", "OWNER", "RIGHTS", "EXPIRES", "MADE BY"),
        *((t.id, t.owner, _rights(t), _expiry(t), t.made_by) for t in found),
    ]
    output.report(as_json, [_facts(token) for token in found], output.table(rows))


@tokens.command()
def revoke(
    token_id: Annotated[str, Argument(metavar="ID", help="From `kvgraft token list`.")],
    database: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Revoke a token, at once and on every replica."""
    with _service(database) as service:
        token = service.call(pb.RevokeTokenRequest(id=token_id), pb.RevokeTokenResponse).token
    output.report(as_json, _facts(token), f"Revoked the token {token.id} of {token.owner}")
