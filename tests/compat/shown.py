"""Where the docs show each kind of fact in surface.txt. What they do not show cannot be promised.

The docs are the README and docs/, with the two files to which they send a reader for the whole list: the
chart's values.yaml, and the wire contract.
"""

import re
from functools import cached_property

import yaml

# The page that lists each family of metrics. It states the family's prefix once, and leaves it out of names.
_METRIC_PAGES = {
    "vllm:kvgraft_": "docs/engines.md",
    "kvgraft_model_": "docs/model-server.md",
    "kvgraft_": "docs/monitoring.md",
}
_MESSAGES = "kvgraft.v1.registry_pb2"
_PAGES_OF_MODULES = {
    "kvgraft_worker.vllm.connector": "docs/engines.md",
    "kvgraft_worker.engine_api": "docs/adding-an-engine.md",
}
_FACT = re.compile(r"(.+?)(?: (takes|needs|can do without|is a|is field|exits with|has the reason) (.+))?")


def _has_word(text, word):
    return re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", text) is not None


def _sections(text, marker):
    """Return the text under each heading of one level, by its title."""
    parts = re.split(rf"(?m)^{marker} (.+)\n", text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


class Docs:
    """The docs of one checkout. `texts` has each file's text, by its path."""

    def __init__(self, root):
        paths = [root / "README.md", *root.glob("docs/**/*.md")]
        paths += [root / "helm/kvgraft/values.yaml", root / "protos/kvgraft/v1/registry.proto"]
        self.texts = {str(path.relative_to(root)): path.read_text() for path in paths}

    def lacking(self, facts):
        """Return the lines of surface.txt that these docs do not show."""
        return {fact for fact in facts if not self._shows(*_FACT.fullmatch(fact).groups())}

    def _shows(self, subject, verb, detail):
        last_word = subject.split()[-1]
        if subject.startswith("$ "):
            return self._shows_command(subject.removeprefix("$ "), detail)
        if subject.startswith("variable "):
            return _has_word(self._manual, last_word)
        if subject.startswith("engine "):
            return f"`{last_word}`" in self.texts["docs/cli.md"]
        if subject.startswith("metric "):
            return self._shows_metric(last_word, detail)
        if subject.startswith("chart value "):
            return self._shows_chart_value(last_word)
        if subject.startswith("connector option "):
            return re.search(rf"(?m)^\|[^|]*`{last_word}`", self.texts["docs/engines.md"]) is not None
        module, _, name = subject.rpartition(".")
        if module in _PAGES_OF_MODULES:
            page = self.texts[_PAGES_OF_MODULES[module]]
            return module in page and _has_word(page, name)
        if subject.startswith("rpc "):
            return f"rpc {subject.rpartition('.')[2]}(" in self._contract
        if subject.startswith(_MESSAGES):
            return self._shows_message(subject.removeprefix(f"{_MESSAGES}."), detail)
        return self._shows_python(subject, verb, detail)

    @cached_property
    def _manual(self):
        return "\n".join(text for path, text in self.texts.items() if path.endswith(".md"))

    @cached_property
    def _contract(self):
        is_named = "protos/kvgraft/v1/registry.proto" in self._manual and _MESSAGES in self._manual
        return self.texts["protos/kvgraft/v1/registry.proto"] if is_named else ""

    @cached_property
    def _chart_values(self):
        is_named = "helm/kvgraft/values.yaml" in self._manual
        return yaml.safe_load(self.texts["helm/kvgraft/values.yaml"]) if is_named else {}

    @cached_property
    def _commands(self):
        return _sections(self.texts["docs/reference/cli.md"], "##")

    @cached_property
    def _python_names(self):
        """The reference's text on each module, exported name and member, by its full name."""
        found = {}
        for module, names in _sections(self.texts["docs/reference/sdk.md"], "##").items():
            found[module] = ""
            for name, text in _sections(names, "###").items():
                found[f"{module}.{name}"] = text
                for line, member in re.findall(r"(?m)^(- `(\w+).*)", text):
                    found[f"{module}.{name}.{member}"] = line
        return found

    def _shows_command(self, command, option):
        if command == "kvgraft":
            return option is None or _has_word(self._manual, f"kvgraft {option}")
        text = self._commands.get(command)
        if text is None or option is None:
            return text is not None
        if option.startswith("argument "):
            return len(re.findall(r"(?m)^\| `[^-]", text)) > int(option.removeprefix("argument "))
        return _has_word(text, option.removeprefix("$"))

    def _shows_metric(self, name, reason):
        prefix = next(prefix for prefix in _METRIC_PAGES if name.startswith(prefix))
        page = self.texts[_METRIC_PAGES[prefix]]
        short = name.removeprefix(prefix)
        is_listed = f"`{prefix}" in page and (f"`{short}`" in page or f"`{short}_total`" in page)
        return is_listed and (reason is None or f"`{reason}`" in page)

    def _shows_chart_value(self, path):
        values = self._chart_values
        for key in path.split("."):
            if not isinstance(values, dict) or key not in values:
                return False
            values = values[key]
        return True

    def _shows_message(self, name, number):
        message, _, field = name.partition(".")
        found = re.search(rf"(?ms)^message {message} \{{(\}}|.*?^\}})", self._contract)
        return found is not None and (not field or _has_word(found[1], f"{field} = {number}"))

    def _shows_python(self, name, verb, detail):
        text = self._python_names.get(name)
        # The reference gives each error's base, and so all its ancestors.
        if text is None or verb in (None, "is a"):
            return text is not None
        if verb == "exits with":
            return f"exits with {detail}." in text
        if detail.startswith("an argument at "):
            return ", /" in text
        if detail in ("*", "**"):
            return re.search(rf"[( ]{re.escape(detail)}\w", text) is not None
        return _has_word(text, detail.split()[0])
