"""What a prefork child needs to know from billiard, which has no public way to ask."""

from typing import Any

from billiard import common, current_process

NEEDS: tuple[str, ...] = (
    "billiard.common:_should_have_exited",
    "billiard.process:BaseProcess._config",
)


def inherited_by_children() -> dict[str, Any]:
    """billiard copies this dict into each process that it forks, and pickles it for a spawn."""
    config: dict[str, Any] = current_process()._config
    return config


def was_told_to_exit() -> bool:
    """Whether this child got SIGTERM, for a hard time limit or `revoke(terminate=True)`."""
    return bool(common._should_have_exited[0])
