"""This user's folder: the signing key, the trust policy, and what is remembered of registries."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from kvgraft import files, policy, text
from kvgraft.errors import InvalidInput
from kvgraft.keys import KeyId, SigningKey
from kvgraft.policy import Policy
from kvgraft.reference import check_name


class Home:
    """`KVGRAFT_HOME`, by default `~/.kvgraft`. Several processes can share one."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(path or os.environ.get("KVGRAFT_HOME") or "~/.kvgraft").expanduser().absolute()
        self.key_path = self.path / "keys" / "signing.pem"
        self.policy_path = self.path / "trust.toml"
        files.make_folder(self.path)
        self._lock = FileLock(self.path / ".lock", mode=0o600)
        self._parsed: tuple[bytes, Policy] = (b"", Policy())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Held for each read-and-rewrite of a file here."""
        with files.explained(f"lock {self.path}"):
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def signing_key(self) -> SigningKey:
        """The first use creates a key and trusts it."""
        if not self.key_path.exists():
            with self.locked():
                if not self.key_path.exists():
                    return self.new_key()
        return SigningKey.from_pem(files.read(self.key_path) or b"", str(self.key_path))

    def new_key(self, name: str | None = None) -> SigningKey:
        """Sign with a new key from now on. The old one is kept beside it, and stays trusted."""
        key = SigningKey()
        with self.locked():
            # Trust comes first: a kill in between must not leave a key that its own machine refuses.
            self.trust(key.id, name or ("me" if "me" not in self.policy().keys else f"me-{key.id.short}"))
            if self.key_path.exists():
                old = self.signing_key()
                files.write(self.key_path.with_name(f"{old.id.short}.pem"), old.pem())
            files.write(self.key_path, key.pem())
        return key

    def policy(self) -> Policy:
        """The policy as the file has it now."""
        data, (known, parsed) = files.read(self.policy_path) or b"", self._parsed
        if data != known:
            parsed = Policy.parse(text.decode(data, str(self.policy_path)), str(self.policy_path))
            self._parsed = data, parsed
        return parsed

    def trust(self, key: KeyId, name: str | None = None, namespaces: Sequence[str] = ()) -> str:
        """Accept a key's deposits and tags, in these namespaces or in all. Returns its name."""
        for namespace in {*namespaces} - {policy.EVERY_NAMESPACE}:
            check_name(namespace, "namespace")
        with self._editing() as (current, table):
            known = current.name_of(key)
            name = check_name(name or known or key.short, "key name")
            if name != known and name in current.keys:
                raise InvalidInput(f"another trusted key is named {name}: choose a name with --name")
            kept = current.keys[known].namespaces if known else [policy.EVERY_NAMESPACE]
            if known and known != name:
                del table[known]
            table[name] = {"key": str(key), "namespaces": list(namespaces or kept)}
        return name

    def distrust(self, key: KeyId) -> None:
        with self._editing() as (current, table):
            for name, entry in current.keys.items():
                if entry.key == key:
                    del table[name]

    @contextmanager
    def _editing(self) -> Iterator[tuple[Policy, dict[str, object]]]:
        """The table of keys, to change. The user's comments survive."""
        import tomlkit

        with self.locked():
            current = self.policy()
            document = tomlkit.parse(text.decode(self._parsed[0], str(self.policy_path)) or policy.TEMPLATE)
            yield current, document.setdefault("keys", tomlkit.table(is_super_table=True))
            files.write(self.policy_path, tomlkit.dumps(document).encode())
