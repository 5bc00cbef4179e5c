"""A throwaway PostgreSQL on loopback."""

import os
import pwd
import subprocess
import tempfile
from pathlib import Path

import psycopg

from harness.processes import Process, free_port
from harness.servers import program

VERSIONS = Path("/usr/lib/postgresql")


class PostgreSQL(Process):
    def __init__(self):
        found = sorted(VERSIONS.glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
        assert found, "initdb is missing: install postgresql"
        self.port = free_port()
        # A folder of its own, because the server may run as a user who cannot enter pytest's.
        self._folder = tempfile.TemporaryDirectory(prefix="pg", ignore_cleanup_errors=True)
        folder, as_user = self._folder.name, []
        if os.getuid() == 0:
            # PostgreSQL refuses to run as root.
            user = pwd.getpwnam("nobody")
            os.chown(folder, user.pw_uid, user.pw_gid)
            as_user = [program("setpriv", "util-linux"), "--clear-groups"]
            as_user += [f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}"]
        initdb = [*as_user, found[-1], "--no-sync", "--no-locale", "--encoding=UTF8"]
        initdb += ["--auth=trust", "--username=postgres", "data"]
        subprocess.run(initdb, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        command = [*as_user, found[-1].with_name("postgres"), "-D", "data", "-F", "-k", ""]
        super().__init__("postgresql", [*command, "-h", "127.0.0.1", "-p", self.port], folder)

    def is_ready(self):
        return "ready to accept connections" in self.logs()

    def execute(self, statement, *parameters):
        address = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        with psycopg.connect(address, autocommit=True) as connection:
            connection.execute(statement, parameters)

    def teardown(self):
        if self.status == "running":
            # A kill would leave its shared memory behind.
            self.signal("SIGQUIT")
            self.wait()
        self._folder.cleanup()
