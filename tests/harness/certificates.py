"""A throwaway authority, and one certificate for 127.0.0.1 that servers and clients share."""

import socket
import ssl
import subprocess
from contextlib import suppress

from harness.processes import free_port
from harness.servers import Redis, ZooKeeper, program


class Certificates:
    def __init__(self, folder):
        names = ("ca.pem", "ca.key", "cert.pem", "cert.key", "both.pem")
        self.ca, ca_key, self.cert, self.key, self.both = (str(folder / name) for name in names)
        _issue(self.ca, ca_key, "authority", ["basicConstraints=critical,CA:TRUE", _SIGNS])
        signed = ["-CA", self.ca, "-CAkey", ca_key]
        _issue(self.cert, self.key, "holder", ["subjectAltName=IP:127.0.0.1"], *signed)
        parts = [(folder / name).read_text() for name in ("cert.key", "cert.pem")]
        (folder / "both.pem").write_text("".join(parts))

    def redis(self, folder, *options, client_certificates="no"):
        """A server that also listens on `tls_port`."""
        port = free_port()
        tls = ["--tls-port", port, "--tls-cert-file", self.cert, "--tls-key-file", self.key]
        tls += ["--tls-ca-cert-file", self.ca, "--tls-auth-clients", client_certificates]
        server = Redis(folder, *tls, *options)
        server.tls_port = port
        return server

    def zookeeper(self, folder):
        """A server that also listens on `tls_port`, where it wants a client's certificate."""
        port = free_port()
        settings = {
            "secureClientPort": port,
            "secureClientPortAddress": "127.0.0.1",
            "serverCnxnFactory": "org.apache.zookeeper.server.NettyServerCnxnFactory",
            "ssl.keyStore.location": self.both,
            "ssl.trustStore.location": self.ca,
        }
        server = ZooKeeper(folder, **settings)
        server.tls_port, is_serving = port, server.is_ready
        # Java loads its TLS code during the first handshake, which can take seconds.
        server.is_ready = lambda: is_serving() and self._shakes_hands(port)
        return server

    def _shakes_hands(self, port):
        context = ssl.create_default_context(cafile=self.ca)
        context.load_cert_chain(self.both)
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), 30) as plain:
            context.wrap_socket(plain, server_hostname="127.0.0.1").close()
            return True
        return False


_SIGNS = "keyUsage=critical,keyCertSign"


def _issue(certificate, key, name, extensions, *options):
    command = [program("openssl", "openssl"), "req", "-config", "/dev/null", "-x509", "-days", "2"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    command += ["-subj", f"/CN={name}", "-keyout", key, "-out", certificate, *options]
    for extension in ["subjectKeyIdentifier=hash", "authorityKeyIdentifier=keyid", *extensions]:
        command += ["-addext", extension]
    subprocess.run(command, check=True, capture_output=True)
