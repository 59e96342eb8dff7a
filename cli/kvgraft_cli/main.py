"""The entry point: the table of commands, and errors as one line and an exit code."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated, Any

import typer

from kvgraft.errors import InvalidInput, KvgraftError, KvgraftWarning
from kvgraft_cli.artifacts import manage, provenance
from kvgraft_cli.common import output
from kvgraft_cli.library import commands
from kvgraft_cli.models import ask, bench, demo, deposit, replay
from kvgraft_cli.operating import lifecycle, serve
from kvgraft_cli.sharing import doctor, logins
from kvgraft_cli.trust import history, keys, signers

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_PANELS: dict[str, list[Any]] = {
    "With a model": [deposit.deposit, ask.ask, replay.replay, deposit.fingerprint, demo.demo, bench.bench],
    "Artifacts": [
        manage.ls,
        provenance.inspect,
        manage.pull,
        manage.publish,
        manage.tag,
        manage.rm,
        manage.copy,
    ],
    "Trust": [provenance.verify, history.audit, history.log],
    "Sharing": [logins.login, logins.logout, logins.whoami, doctor.doctor],
    "Operating": [serve.serve, serve.migrate, lifecycle.gc, lifecycle.quota],
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel)(_command)
for _command in (signers.sync, signers.register, signers.unregister, signers.retire, signers.revoke):
    keys.app.command()(_command)
app.add_typer(commands.app, name="library", rich_help_panel="With a model")
app.add_typer(keys.app, name="key", rich_help_panel="Trust")
app.add_typer(logins.tokens, name="token", rich_help_panel="Operating")


def _print_version(asked: bool) -> None:
    if asked:
        output.say(f"kvgraft {metadata.version('kvgraft')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Deposit a language model's KV state once, and graft it byte-exactly on any matching machine."""


def _show_warning(message: Warning | str, *details: object, **more: object) -> None:
    output.note(f"warning: {message}")


def run(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit code."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", KvgraftWarning)
        warnings.showwarning = _show_warning
        try:
            app(list(arguments), prog_name="kvgraft")
        except SystemExit as done:
            return int(done.code or 0)
        except KvgraftError as error:
            if os.environ.get("KVGRAFT_DEBUG"):
                raise
            output.note(f"error: {error}")
            return error.exit_code
        except UnicodeEncodeError as error:
            if not any(str(error.object) in argument for argument in arguments):
                raise
            output.note("error: an argument is not valid UTF-8")
            return InvalidInput.exit_code
    return 0


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's own lines would repeat ours.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    sys.exit(run(sys.argv[1:]))
