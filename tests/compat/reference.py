"""Writes docs/reference from the code: every promised flag and Python member. `make promise` runs it."""

import ast
import inspect
import itertools
import textwrap

import typer

from kvgraft_cli import main
from tests.compat import surface

FOLDER = surface.ROOT / "docs/reference"
_NOTE = "`make promise` generates this page from the code."


def _cell(text):
    return " ".join((text or "").split()).replace("|", "\\|").replace("*", "\\*")


def _parameter(p):
    if p.param_type_name == "argument":
        name = p.metavar or p.name.upper()
    else:
        name = ", ".join([*p.opts, *p.secondary_opts]) + ("" if p.is_flag else f" {p.metavar or 'VALUE'}")
    notes = [_cell(p.help), "Required." * p.required, f"Variable: `{p.envvar}`." * bool(p.envvar)]
    if p.default is not False and p.default not in (None, ""):
        notes.append(f"Default: `{p.default}`.")
    return f"| `{name}` | {' '.join(filter(None, notes))} |"


def _command(name, command):
    yield from (f"## {name}", "", inspect.cleandoc(command.help), "")
    if command.params:
        yield from ("| Argument or flag | Meaning |", "|---|---|", *map(_parameter, command.params), "")
    for word, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", inner)


def _definition(found):
    return ast.parse(textwrap.dedent(inspect.getsource(found))).body[0]


def _signature(function):
    """From the source, so that it reads the same on every version of Python."""
    node = _definition(function)
    arguments = ast.unparse(node.args).removeprefix("self").removeprefix("cls").removeprefix(", ")
    return f"({arguments})" + (f" -> {ast.unparse(node.returns)}" if node.name != "__init__" else "")


def _fields(kind):
    """Each annotated field's type, and the string below it."""
    for base in (base for base in reversed(kind.__mro__) if base.__module__.startswith("kvgraft")):
        for node, following in itertools.pairwise([*_definition(base).body, None]):
            if isinstance(node, ast.AnnAssign):
                about = following.value.value if isinstance(following, ast.Expr) else ""
                yield node.target.id, (f": {ast.unparse(node.annotation)}", about)


def _member(kind, name, fields):
    found = getattr(kind, name, None)
    if getter := getattr(found, "fget", None) or getattr(found, "func", None):
        shape, about = f": {ast.unparse(_definition(getter).returns)}", getter.__doc__
    elif callable(found):
        shape, about = _signature(found), found.__doc__
    else:
        shape, about = fields.get(name, ("", ""))
    return f"- `{name}{shape}`" + (f"  \n  {' '.join(about.split())}" if about else "")


def _exported(module, name):
    found = getattr(module, name)
    if inspect.ismodule(found):
        return
    yield from (f"### {name}", "")
    remark = None
    if inspect.isfunction(found) or (name in surface.MADE_BY_USERS and "__init__" in vars(found)):
        made = found if inspect.isfunction(found) else found.__init__
        if made.__code__.co_filename != "<string>":  # A dataclass is made from the fields below.
            yield from (f"`{name}{_signature(made)}`", "")
            remark = inspect.getdoc(made) if made is not found and made.__doc__ else None
    for about in (ast.get_docstring(_definition(found)), remark):
        yield from (about, "") if about else ()
    if isinstance(found, type) and issubclass(found, Exception):
        code = f" The command line exits with {found.exit_code}." if hasattr(found, "exit_code") else ""
        yield from (f"It derives from `{found.__base__.__name__}`.{code}", "")
    elif isinstance(found, type):
        fields, members = dict(_fields(found)), surface.members(found)
        ordered = [
            name for name in dict.fromkeys([*fields, *vars(found), *sorted(members)]) if name in members
        ]
        yield from (*(_member(found, name, fields) for name in ordered), "")


def pages():
    commands = [
        "# Every command and flag",
        "",
        f"{_NOTE} For an overview, see [the command line](../cli.md).",
        "",
    ]
    for word, command in typer.main.get_command(main.build_app()).commands.items():
        commands += _command(f"kvgraft {word}", command)
    members = ["# Every public Python name", "", f"{_NOTE} For an overview, see [the SDK](../sdk.md).", ""]
    members += [
        "Two more import paths are public. `kvgraft.v1.registry_pb2` has the wire contract's messages, and",
        "`kvgraft_worker.vllm.connector` has [vLLM's connector](../engines.md#serve).",
        "",
        "A `Target` is a reference or the path of an archive. A `PublicKey` is a key's id, its PEM text, or",
        "the `Path` of its PEM file. `Progress` is a function of the work done and the total. `Segments` is",
        "a `Prompt`, or a list of strings and lists of token ids.",
        "",
    ]
    for module in surface.MODULES:
        members += [
            f"## {module.__name__}",
            "",
            *(line for name in module.__all__ for line in _exported(module, name)),
        ]
    return {FOLDER / "cli.md": "\n".join(commands), FOLDER / "sdk.md": "\n".join(members)}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text)
