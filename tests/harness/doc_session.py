"""Types a Python session from the docs, given as a file, as slowly as a person would."""

import doctest
import sys
from pathlib import Path

from celery.result import AsyncResult

from celery_dlock.status import all_keys
from harness.processes import until


def has_arrived(result):
    """The call has ended, runs, or is in a wait queue that has stopped moving."""
    for status in all_keys(result.app):
        holders, waiters = ({who.id for who in both} for both in (status.holders, status.waiters))
        if result.id in holders | waiters:
            if not waiters:
                return True
            limit = result.app.tasks[status.waiters[0].task].lock_options.lock_limit
            return len(holders) == limit and not holders & waiters
    return result.ready()


class Typist(doctest.DocTestRunner):
    def report_start(self, out, test, example):
        if "--with-worker" in sys.argv:
            for value in list(test.globs.values()):
                for result in value if isinstance(value, list) else [value]:
                    if isinstance(result, AsyncResult):
                        until(lambda result=result: has_arrived(result), 60)


if __name__ == "__main__":
    sys.path.insert(0, "")
    # One more statement, so that the last call has arrived before the next command.
    text = Path(sys.argv[1]).read_text() + ">>> pass\n"
    session = doctest.DocTestParser().get_doctest(text, {}, "session", None, 0)
    sys.exit(Typist(optionflags=doctest.ELLIPSIS).run(session).failed)
