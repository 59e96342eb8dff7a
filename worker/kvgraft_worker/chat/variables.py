"""The variables that a chat template takes from its caller, found by parsing it."""

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import jinja2
from jinja2 import meta, nodes

_GENERATION = re.compile(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}")
"""transformers' own tag, which marks a reply for training."""
_FROM_THE_RENDERER = {
    *("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"),
    *("bos_token", "eos_token", "pad_token", "unk_token"),
}


@dataclass(frozen=True, slots=True)
class Variables:
    """What a caller can set in one template."""

    undeclared: frozenset[str]
    """Every name whose value might reach the text. Some are the template's own, set under a condition."""
    options: Mapping[str, frozenset[str]]
    """Those that it reads before it sets them, each with the strings to which it is compared."""


def _sources(template: str) -> list[str]:
    """Return the source of each of a tokenizer's templates.

    A tokenizer with several named templates gives the text of their dictionary.
    """
    if template.startswith("{'"):
        with suppress(ValueError, SyntaxError):
            return list(ast.literal_eval(template).values())
    return [template]


def _uses(node: nodes.Node) -> Iterator[tuple[str, bool]]:
    """Each use of a name in the order of evaluation, and whether it is a read."""
    if isinstance(node, nodes.Name) and node.ctx != "param":
        yield node.name, node.ctx == "load"
    elif isinstance(node, nodes.Macro):
        yield node.name, False
    children = [node.node, node.target] if isinstance(node, nodes.Assign) else node.iter_child_nodes()
    for child in children:
        yield from _uses(child)


def _compared_with(tree: nodes.Template, name: str) -> frozenset[str]:
    return frozenset(
        constant.value
        for comparison in tree.find_all(nodes.Compare)
        if isinstance(comparison.expr, nodes.Name) and comparison.expr.name == name
        for constant in comparison.find_all(nodes.Const)
        if isinstance(constant.value, str)
    )


@lru_cache(maxsize=16)
def of(template: str) -> Variables:
    """The variables of a template's source. If Jinja cannot parse it, any of its words may be one."""
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    undeclared: set[str] = set()
    options: dict[str, frozenset[str]] = {}
    for source in _sources(template):
        try:
            tree = environment.parse(_GENERATION.sub("", source))
            names = meta.find_undeclared_variables(tree)
        except jinja2.TemplateSyntaxError:
            undeclared.update(re.findall(r"\w+", source))
            continue
        undeclared.update(names)
        is_read_first: dict[str, bool] = {}
        for name, is_read in _uses(tree):
            is_read_first.setdefault(name, is_read)
        for name in names - _FROM_THE_RENDERER:
            if is_read_first.get(name):
                options[name] = options.get(name, frozenset()) | _compared_with(tree, name)
    return Variables(frozenset(undeclared), options)
