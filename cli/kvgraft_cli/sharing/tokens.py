"""The `token` commands."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Annotated, Any

from typer import Argument, Option, Typer

import kvgraft
from kvgraft import InvalidInput
from kvgraft.base import units
from kvgraft.types import Token
from kvgraft_cli.common import options, output

app = Typer(help="Tokens for a shared registry.", no_args_is_help=True)


def facts_of(token: Token) -> dict[str, Any]:
    """Return a token's JSON, without its secret."""
    return {name: value for name, value in asdict(token).items() if name not in ("secret", "also_revoked")}


def rights_of(token: Token) -> str:
    grants = sorted(token.grants.items())
    return ", ".join(f"{right} {'everywhere' if name == '*' else f'in {name}'}" for name, right in grants)


def expiry_of(token: Token) -> str:
    if token.revoked:
        return "revoked"
    if token.expires_at and token.expires_at < datetime.now(UTC):
        return "expired"
    return output.when(token.expires_at) if token.expires_at else "never"


@contextmanager
def _opened(database: str | None) -> Iterator[kvgraft.Tokens]:
    """Open the tokens of the current registry, or else those in a catalog's database."""
    if database is None:
        with kvgraft.connect() as registry:
            yield registry.tokens
    else:
        with kvgraft.Tokens.in_database(database) as tokens:
            yield tokens


def _right(word: str) -> Any:
    return Option(
        f"--{word}", metavar="NAMESPACE", help=f"May {word} there. '*' is every namespace. Can be repeated."
    )


@app.command()
def create(
    owner: Annotated[str, Argument(help="Whose token it is. The log shows this name.")],
    read: Annotated[list[str] | None, _right("read")] = None,
    learn: Annotated[
        list[str] | None,
        Option(metavar="NAMESPACE", help="May read there, and ask for prefixes. Can be repeated."),
    ] = None,
    converse: Annotated[
        list[str] | None,
        Option(metavar="NAMESPACE", help="May learn there, and store conversations. Can be repeated."),
    ] = None,
    write: Annotated[list[str] | None, _right("write")] = None,
    admin: Annotated[list[str] | None, _right("admin")] = None,
    expires: Annotated[str, Option(help="A time such as 30d, or never.")] = "90d",
    database: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Create a token, and print it. It cannot be shown again."""
    lifetime = None if expires == "never" else units.duration(expires, "--expires")
    if not lifetime and expires != "never":
        raise InvalidInput("--expires must be above zero, or never")
    with _opened(database) as tokens:
        token = tokens.create(
            owner,
            read=read or (),
            learn=learn or (),
            converse=converse or (),
            write=write or (),
            admin=admin or (),
            lifetime=lifetime,
        )
    output.note(
        f"Token {token.id} for {owner} on {tokens.address}: {rights_of(token)}. Expires: {expiry_of(token)}."
    )
    output.report(as_json, facts_of(token) | {"token": token.secret}, str(token.secret))


@app.command("list")
def list_tokens(database: options.Database = None, as_json: options.Json = False) -> None:
    """List the tokens that you manage."""
    with _opened(database) as tokens:
        found = tokens.list()
    rows = [
        ("ID", "OWNER", "RIGHTS", "EXPIRES", "MADE BY"),
        *((t.id, t.owner, rights_of(t), expiry_of(t), t.made_by) for t in found),
    ]
    output.report(as_json, [facts_of(token) for token in found], output.table(rows))


@app.command()
def revoke(
    token_id: Annotated[
        str, Argument(metavar="ID", help="Its id, or its owner's name: see `kvgraft token list`.")
    ],
    keep_made: Annotated[bool, Option("--keep-made", help="Spare the tokens that it made.")] = False,
    database: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Revoke a token and those that it made, on every replica."""
    with _opened(database) as tokens:
        token = tokens.revoke(token_id, keep_made=keep_made)
    more = f", and those that it made: {', '.join(token.also_revoked)}" if token.also_revoked else ""
    facts = facts_of(token) | {"also_revoked": token.also_revoked}
    output.report(as_json, facts, f"Revoked the token {token.id} of {token.owner}{more}")
