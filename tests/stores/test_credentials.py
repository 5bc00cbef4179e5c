"""Passwords, ACLs and TLS: the right ones work, a wrong one is said at start, and none is shown."""

import logging
import re
import traceback
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import pytest
import redis
from kazoo.client import KazooClient
from kazoo.exceptions import NoAuthError

from celery_dlock import StoreUnavailable, TaskSkipped
from celery_dlock.errors import AccessDenied, ConfigurationError
from celery_dlock.leases.ids import new_id
from celery_dlock.stores import open_store
from celery_dlock.stores.base import Claim
from harness.certificates import Certificates
from harness.clusters import Cluster, Independent, SentinelGroup
from harness.servers import Redis
from harness.store_suite import StoreSuite, is_refused, take

SECRET = "hunter2"
PASSWORD = f"{SECRET}:/@#;%"
ENCODED = quote(PASSWORD, safe="")

_PAGE = (Path(__file__).parents[2] / "docs" / "high-availability.md").read_text()


def documented_rules(user):
    """The permissions in the docs, so that what they say is what is tested."""
    return re.search(rf"ACL SETUSER {user} on >\S+ (.*?)\n(```|ACL)", _PAGE, re.DOTALL)[1].split()


def add_user(server, rules, name="dlock"):
    # Before Redis 7, a new user has all channels.
    fresh = ("reset", "resetchannels", "on", f">{PASSWORD}")
    server.client.execute_command("ACL", "SETUSER", name, *fresh, *rules)


def as_user(url, name="dlock", password=ENCODED):
    return url.replace("://", f"://{name}:{password}@")


def locks(url, **options):
    """Start as a worker does, and use a lock."""
    with closing(open_store(url, options, "dlock", 30)) as store:
        assert SECRET not in f"{store.weaknesses()} {store.address}"
        key = new_id()
        owner, _ = take(store, key, claims=[Claim("c", "v", 1)])
        assert is_refused(store, key)
        store.release(key, owner)


def refusal(url, kind=AccessDenied, **options):
    with pytest.raises(kind) as caught, closing(open_store(url, options, "dlock", 30)) as store:
        store.weaknesses()
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


@pytest.fixture(autouse=True)
def nothing_logs_a_password(caplog):
    caplog.set_level(1)
    yield
    ours = [r for r in caplog.get_records("call") if r.name.startswith(("celery_dlock", "kazoo"))]
    assert not [record for record in ours if SECRET in logging.Formatter().format(record)]


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


class TestTheLeastPermissions(StoreSuite):
    @pytest.fixture
    def connect(self, redis_server):
        add_user(redis_server, documented_rules("dlock"))
        stores = []

        def connect(lease):
            stores.append(open_store(as_user(redis_server.url), {}, "dlock", lease))
            return stores[-1]

        yield connect
        for store in stores:
            store.close()
        assert not [e for e in redis_server.client.acl_log() if "client" not in e["object"]]


def test_each_missing_permission_is_an_error_at_start(redis_server):
    rules = documented_rules("dlock")
    url = as_user(redis_server.url).replace("/0", "/1")
    add_user(redis_server, rules)
    locks(url)
    # Only the command line scans.
    for missing in set(rules) - {"+scan", "resetchannels"}:
        add_user(redis_server, [rule for rule in rules if rule != missing])
        assert str(redis_server.port) in refusal(url), missing


def test_a_password_opens_a_port_and_a_unix_socket(folder):
    path = folder / "redis.sock"
    with Redis(folder, "--requirepass", PASSWORD, "--unixsocket", path) as server:
        locks(as_user(server.url, ""))
        locks(server.url, password=PASSWORD)
        locks(f"redis+socket://:{ENCODED}@{path}?virtual_host=2")
        with redis.Redis(unix_socket_path=str(path), password=PASSWORD, db=2) as client:
            assert client.exists("dlock:token")
        refusal(server.url)
        refusal(as_user(server.url, "", SECRET))
        refusal(f"redis+socket://:{SECRET}@{path}")


@pytest.mark.parametrize("scheme", ["redis", "sentinel", "redis+cluster", "zookeeper"])
@pytest.mark.parametrize("password", [f"{SECRET}/x", f"12/{SECRET}", f"12#{SECRET}", f"[{SECRET}]"])
def test_a_password_that_is_not_percent_encoded_is_never_shown(scheme, password):
    url = f"{scheme}://127.0.0.1:{password}@127.0.0.1:1"
    options = {"master_name": "m"} if scheme == "sentinel" else {}
    try:
        shown = open_store(url, options, "p", 30).address
    except ConfigurationError as error:
        shown = "".join(traceback.format_exception(error))
    else:
        assert re.search(r"://127.0.0.1:1\b", shown)
    assert SECRET not in shown


class Provider(redis.CredentialProvider):
    password = PASSWORD

    def get_credentials(self):
        if not self.password:
            raise RuntimeError(f"the vault did not take {SECRET}")
        return "dlock", self.password


def test_a_credential_provider_is_asked_for_each_connection(redis_server):
    add_user(redis_server, documented_rules("dlock"))
    locks(as_user(redis_server.url, "stale") + f"?credential_provider={__name__}.Provider")
    provider = Provider()
    with closing(open_store(redis_server.url, {"credential_provider": provider}, "dlock", 30)) as s:
        take(s)
        redis_server.client.execute_command("ACL", "SETUSER", "dlock", "resetpass", ">rotated")
        provider.password = "rotated"
        assert redis_server.client.client_kill_filter(user="dlock")
        assert is_refused(s)
    provider.password = None
    said = refusal(redis_server.url, StoreUnavailable, credential_provider=provider)
    assert "the credential provider raised RuntimeError" in said


def test_sentinels_have_a_login_of_their_own(folder):
    with SentinelGroup(folder, replicas=1, sentinels=1, down_after=60) as group:
        add_user(group.primary, documented_rules("dlock"))
        add_user(group.sentinels[0], documented_rules("finder"), "finder")
        login = {"username": "finder", "password": PASSWORD}
        locks(as_user(group.url), **group.options, sentinel_kwargs=login)
        assert not [e for e in group.sentinels[0].client.acl_log() if "client" not in e["object"]]
        refusal(as_user(group.url, password=SECRET), **group.options, sentinel_kwargs=login)
        # A Sentinel that is down must not hide the refusal of the others.
        dead = group.url.replace(str(group.sentinels[0].port), str(group.replicas[0].port))
        group.replicas[0].kill()
        wrong = login | {"password": SECRET}
        for url in (f"{group.url};{dead}", f"{dead};{group.url}"):
            refusal(url, **group.options, sentinel_kwargs=wrong)


def test_a_sentinel_user_that_may_not_list_replicas_stops_the_worker_at_start(site, folder):
    with SentinelGroup(folder, replicas=1, sentinels=1, down_after=60) as group:
        rules = documented_rules("finder")
        rules.remove("+sentinel|replicas")
        add_user(group.sentinels[0], rules, "finder")
        options = group.options | {"sentinel_kwargs": {"username": "finder", "password": PASSWORD}}
        assert "run the 'sentinel" in refusal(group.url, **options)
        site.configure(dlock_url=group.url, dlock_options=options, dlock_lease=30)
        worker = site.celery("worker", "-P", "solo", "-l", "DEBUG")
        assert worker.wait(60)
    assert re.search(r"AccessDenied: .*run the 'sentinel", worker.logs())
    assert SECRET not in worker.logs()


def test_a_clusters_login_serves_for_the_nodes_that_are_discovered(folder):
    with Cluster(folder, node_timeout=60) as cluster:
        for node in cluster.members:
            add_user(node, [*documented_rules("dlock"), "+cluster|slots"])
        locks(as_user(cluster.url))
        add_user(cluster.members[2], ["off"])
        refusal(as_user(cluster.url))


def test_one_wrong_password_of_three_is_an_error_though_the_majority_is_right(folder):
    with Independent(folder, "--requirepass", PASSWORD) as group:
        url = as_user(group.url, "")
        locks(url)
        assert str(group.members[0].port) in refusal(url.replace(ENCODED, SECRET, 1))


def test_tls_verifies_the_certificate_and_the_host_name_unless_told_not_to(folder, certificates):
    with certificates.redis(folder) as server:
        right, wrong = (f"rediss://{host}:{server.tls_port}" for host in ("127.0.0.1", "localhost"))
        locks(right, ssl_ca_certs=certificates.ca)
        locks(f"{right}/0?ssl_cert_reqs=CERT_REQUIRED&ssl_ca_certs={certificates.ca}")
        assert "certificate verify failed" in refusal(right)
        assert "mismatch" in refusal(wrong, ssl_ca_certs=certificates.ca)
        locks(wrong, ssl_ca_certs=certificates.ca, ssl_check_hostname=False)
        locks(f"{wrong}?ssl_cert_reqs=none")
        assert "ssl_ca_certs" in refusal(right, ConfigurationError, ssl_ca_certs=folder / "absent")


def test_a_client_certificate_is_presented(folder, certificates):
    with certificates.redis(folder, client_certificates="yes") as server:
        url, ca = f"rediss://127.0.0.1:{server.tls_port}", certificates.ca
        locks(url, ssl_ca_certs=ca, ssl_certfile=certificates.cert, ssl_keyfile=certificates.key)
        refusal(url, StoreUnavailable, ssl_ca_certs=ca)


def test_a_tls_broker_with_a_password_is_all_the_set_up(site, folder, certificates):
    with certificates.redis(folder, "--requirepass", PASSWORD) as server:
        site.configure(broker_url=f"rediss://:{ENCODED}@127.0.0.1:{server.tls_port}/0")
        site.configure(broker_use_ssl={"ssl_cert_reqs": 2, "ssl_ca_certs": certificates.ca})
        site.configure(dlock_url=None, dlock_lease=30)
        worker = site.worker(arguments=["-l", "DEBUG"])
        site.hold()
        with pytest.raises(TaskSkipped):
            site.send().get(30)
        assert f"Locks are in rediss://127.0.0.1:{server.tls_port}/0" in worker.logs()
        assert SECRET not in worker.logs()


def test_a_wrong_password_stops_the_worker_at_start(site, folder):
    with Redis(folder, "--requirepass", PASSWORD) as server:
        site.configure(dlock_url=as_user(server.url, "", SECRET), dlock_lease=30)
        worker = site.celery("worker", "-P", "solo", "-l", "DEBUG")
        assert worker.wait(60)
    assert f"AccessDenied: Redis at {server.url}" in worker.logs()
    assert SECRET not in worker.logs()


def test_a_digest_login_shuts_others_out_of_our_nodes(zookeeper_server):
    url = f"{zookeeper_server.url}/{(chroot := new_id())}"
    with closing(open_store(as_user(url), {}, "dlock", 30)) as store:
        owner, _ = take(store, claims=[Claim("c", "v", 30)])
        stranger = KazooClient(f"127.0.0.1:{zookeeper_server.port}")
        stranger.start(30)
        try:
            for path in ("claims", "locks", "locks/k", f"locks/k/hold-{owner}"):
                with pytest.raises(NoAuthError):
                    stranger.get(f"/{chroot}/dlock/{path}")
        finally:
            stranger.stop()
            stranger.close()
    locks(url, auth_data=[("digest", f"dlock:{PASSWORD}")])
    assert "Check the credentials" in refusal(as_user(url, password=SECRET))
    refusal(url)


def test_zookeepers_tls_verifies_the_certificate_and_the_host_name(folder, certificates):
    with certificates.zookeeper(folder) as server:
        right, wrong = (f"zookeeper://{h}:{server.tls_port}" for h in ("127.0.0.1", "localhost"))
        tls = {"use_ssl": True, "certfile": certificates.cert, "keyfile": certificates.key}
        locks(right, **tls, ca=certificates.ca)
        assert "certificate verify failed" in refusal(right, **tls)
        assert "mismatch" in refusal(wrong, **tls, ca=certificates.ca)
        locks(wrong, **tls, ca=certificates.ca, check_hostname=False)
        locks(wrong, **tls, verify_certs=False)
