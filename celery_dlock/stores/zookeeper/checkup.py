"""What kind of server this is, and whether locks can ever work on it. For use within `run`.

Nothing here uses the four-letter commands, which servers refuse by default.
"""

from contextlib import suppress
from uuid import uuid4

from kazoo import exceptions

from celery_dlock.errors import ConfigurationError
from celery_dlock.stores.zookeeper.session import Session
from celery_dlock.stores.zookeeper.tree import Tree

# Since 3.5 it lists the members of an ensemble, and is empty on a standalone server.
CONFIG = "/zookeeper/config"

_REMEDIES = {
    exceptions.UnimplementedError: "is older than 3.5. Upgrade it",
    exceptions.BadArgumentsError: "does not allow a character of the chroot. Change dlock_url",
    exceptions.NoChildrenForEphemeralsError: "has an ephemeral node in our path. Change the chroot",
    exceptions.EphemeralOnLocalSessionError: (
        "allows no ephemeral nodes. Set localSessionsUpgradingEnabled=true on its servers"
    ),
}


def is_standalone(session: Session) -> bool:
    """False when in doubt."""
    with suppress(exceptions.NoAuthError):
        config = session.wait(session.client.exists_async(CONFIG))
        return bool(config) and not config.dataLength
    return False


def refuse_mistakes(session: Session, tree: Tree) -> None:
    try:
        tree.touch()
        _check_version(session, tree)
        for folder in tree.locks, tree.claims.folder:
            _try_writing(session, folder)
    except tuple(_REMEDIES) as error:
        remedy = _REMEDIES[type(error)]
        raise ConfigurationError(f"ZooKeeper at {session.address} {remedy}.") from None
    if session.has_alternatives and is_standalone(session):
        raise ConfigurationError(
            f"{session.address} names several servers, but one of them is standalone, so workers "
            "on the others would not see its locks. Name one server, or the members of an ensemble."
        )


def _check_version(session: Session, tree: Tree) -> None:
    """This kind of request came with 3.5. An older server answers that it is unimplemented."""
    with suppress(exceptions.NodeExistsError):
        session.wait(session.client.create_async(tree.locks, include_data=True))


def _try_writing(session: Session, folder: str) -> None:
    """Use each permission that we need, in a transaction that leaves nothing."""
    session.ensure(folder)
    session.wait(session.client.get_async(folder))
    path, transaction = f"{folder}/{uuid4().hex}", session.client.transaction()
    transaction.set_data(folder, b"")
    transaction.create(path, ephemeral=True)
    transaction.check(path, 0)
    transaction.set_data(path, b"")
    transaction.delete(path)
    session.results(transaction.commit_async())
