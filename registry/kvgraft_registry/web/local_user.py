"""The person who runs `kvgraft web`, whose pages go by the same home as that person's commands."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kvgraft.config import endpoints, environment
from kvgraft.config.home import Home
from kvgraft.connection.connection import Connection
from kvgraft.errors import IntegrityError, InvalidInput, TrustError
from kvgraft.formats.attestation import Attestation, Tag
from kvgraft.formats.reference import Reference
from kvgraft.rpc.opening import open_for
from kvgraft.trust.decision import Trust
from kvgraft.trust.notices import Notices
from kvgraft.trust.policy import Policy


class LocalClient:
    """What `verify` would go by in one namespace, if that person ran it now."""

    def __init__(self, connection: Connection) -> None:
        self._tags = connection.verifier.tags
        self.refusal = ""
        """Why it would refuse every artifact, as for a log that was rolled back."""
        try:
            self.trust = connection.verifier.trust(connection.namespace)
        except (IntegrityError, InvalidInput, TrustError) as error:
            self.refusal = str(error)
            self.trust = Trust(Policy(), Notices(), connection.namespace, lambda _: ())

    def check_not_rolled_back(self, tag: Attestation[Tag]) -> None:
        """Raise if the home has seen a later value of a tag than the registry has."""
        claim = tag.claim
        reference = Reference(claim.namespace, claim.name, claim.tag)
        known = self._tags.seen(reference)
        counter, _ = known.get(claim.fingerprint, (0, None))
        if counter < claim.counter or known.get(claim.fingerprint) == (claim.counter, tag.subject):
            return
        # The tag may have moved since the page read it, so the registry is asked again.
        for entry in self._tags.entries(reference):
            if entry.claim.fingerprint == claim.fingerprint:
                self._tags.advance(entry, known)


@dataclass(frozen=True, slots=True)
class LocalUser:
    """A home, and the registry's folder that its console shows."""

    home: Path
    registry: str
    variables: Mapping[str, str]
    """What a command needs to reach both from another shell."""

    @classmethod
    def of_this_process(cls, registry: str) -> Self:
        home = Home()
        variables = {}
        if environment.names_home():
            variables["KVGRAFT_HOME"] = str(home.path)
        if environment.registry() or endpoints.default_address(home) != registry:
            variables["KVGRAFT_REGISTRY"] = registry
        return cls(home.path, registry, variables)

    @contextmanager
    def client(self, namespace: str) -> Iterator[LocalClient]:
        """Open a new client, as a command does, so that it knows only what the home has now."""
        home = Home(self.home)
        service = open_for(home, endpoints.Endpoint(self.registry, namespace, token="", ca_cert=""))
        with closing(Connection(service, home, namespace)) as connection:
            yield LocalClient(connection)
