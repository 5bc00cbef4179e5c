"""Throwaway servers on loopback. A missing one is an error that names its package."""

import os
import shutil
from pathlib import Path

import redis

from harness.processes import Process, ask, free_port

JARS = Path("/usr/share/java")
REDIS_SERVER = os.environ.get("REDIS_SERVER", "redis-server")
RABBITMQ_BIN = os.environ.get("RABBITMQ_BIN", "/usr/lib/rabbitmq/bin")


def program(name, package, path=None):
    found = shutil.which(name, path=path)
    assert found, f"{name} is missing: install {package}"
    return found


class Redis(Process):
    def __init__(self, folder, *options, port=None):
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.celeryconfig = {"url": self.url, "host_url": self.url}
        command = [program(REDIS_SERVER, "redis-server"), "--bind", "127.0.0.1"]
        command += ["--port", self.port, "--save", "", "--dbfilename", f"{self.port}.rdb"]
        super().__init__(f"redis-{self.port}", [*command, *options], folder)
        self.client = redis.Redis.from_url(self.url, decode_responses=True, protocol=2)

    def is_ready(self):
        return (ask(self.port, b"PING\r\n") or b"").startswith((b"+PONG", b"-NOAUTH"))


class ZooKeeper(Process):
    main_class = "org.apache.zookeeper.server.ZooKeeperServerMain"

    def __init__(self, folder, **settings):
        assert (JARS / "zookeeper.jar").exists(), "zookeeper.jar is missing: install zookeeper"
        self.port = free_port()
        self.url = f"zookeeper://127.0.0.1:{self.port}"
        self.data = Path(folder, f"zookeeper-{self.port}")
        self.data.mkdir(parents=True)
        settings = {
            "tickTime": 100,
            "maxSessionTimeout": 60_000,
            "dataDir": self.data,
            "clientPortAddress": "127.0.0.1",
            "clientPort": self.port,
            "forceSync": "no",
            "preAllocSize": 1024,
            "4lw.commands.whitelist": "*",
            "admin.enableServer": "false",
            **settings,
        }
        config = self.data / "zoo.cfg"
        config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        jars = f"{JARS / 'zookeeper.jar'}:{JARS / 'netty-codec.jar'}"
        java = [program("java", "zookeeper"), "-Xmx512m", "-XX:+UseSerialGC", "-XX:-UsePerfData"]
        java += ["-XX:TieredStopAtLevel=1", "-cp", jars, self.main_class, config]
        super().__init__(f"zookeeper-{self.port}", java, folder)

    def is_ready(self):
        return b"Mode:" in (ask(self.port, b"srvr") or b"")


class RabbitMQ(Process):
    def __init__(self, folder, erlang_options=""):
        folder = Path(folder)
        self.port, epmd_port = free_port(), free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}//"
        self.celeryconfig = {"url": self.url, "host_url": self.url}
        # A RabbitMQ that brings its own Erlang has it in the same folder.
        path = os.pathsep.join([RABBITMQ_BIN, os.environ["PATH"]])
        epmd = program("epmd", "rabbitmq-server", path)
        self._epmd = Process("epmd", [epmd, "-address", "127.0.0.1", "-port", epmd_port], folder)
        listener = f"listeners.tcp.1 = 127.0.0.1:{self.port}\n"
        (folder / "rabbitmq.conf").write_text(listener)
        (folder / "plugins").write_text("[].")
        env = {
            "HOME": folder,
            "PATH": path,
            "ERL_EPMD_PORT": epmd_port,
            "RABBITMQ_NODENAME": f"rabbit{self.port}@localhost",
            "RABBITMQ_CONFIG_FILE": folder / "rabbitmq.conf",
            "RABBITMQ_MNESIA_BASE": folder / "data",
            "RABBITMQ_LOG_BASE": folder,
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_ENABLED_PLUGINS_FILE": folder / "plugins",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none "
            "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} " + erlang_options,
        }
        server = program("rabbitmq-server", "rabbitmq-server", RABBITMQ_BIN)
        super().__init__("rabbitmq", [server], folder, env)

    def launch(self):
        self._epmd.launch()
        return super().launch()

    def is_ready(self):
        return ask(self.port, b"AMQP\x00\x00\x09\x01")

    def teardown(self):
        super().teardown()
        self._epmd.teardown()
