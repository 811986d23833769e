import os
import pwd
import re
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from clusters import NEAP, command, frozen, until

import neap


def status_of(client):
    return client._api.get("/v1/status").json()


@pytest.fixture
def client_file(monkeypatch, tmp_path):
    monkeypatch.delenv("NEAP_URL")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "neap").mkdir()
    return tmp_path / "neap/client.toml"


not_on_a_server = pytest.mark.skipif(Path("/run/neap").exists(), reason="this host's own cluster comes first")


@not_on_a_server
@pytest.mark.skipif(Path("/etc/neap").exists(), reason="this host's own cluster comes first")
def test_a_personal_cluster_is_found_with_no_settings(cluster, client_file, monkeypatch):
    with pytest.raises(neap.Unreachable, match="no coordinator at unix:.*neap up"):
        neap.submit(["true"])
    monkeypatch.setenv("XDG_STATE_HOME", str(cluster.folder))
    assert neap.submit(["true"]).wait(30).state == "succeeded"


def test_a_saved_login_is_used_but_its_token_goes_to_no_other_url(cluster, shared, client_file, monkeypatch):
    login = [NEAP, "login", ",".join(shared.urls)]
    subprocess.run(login, input=shared.token.encode(), check=True, capture_output=True)
    assert status_of(neap.Client())["shared"]
    monkeypatch.setenv("NEAP_URL", shared.urls[0])
    with pytest.raises(neap.Untrusted):
        neap.job(1)
    monkeypatch.setenv("NEAP_URL", cluster.read("api.url"))
    monkeypatch.setenv("NEAP_TOKEN", cluster.read("api.token"))
    assert not status_of(neap.Client())["shared"]
    with pytest.raises(neap.ApiError) as refusal:
        neap.Client(cluster.read("api.url")).job(1)
    assert refusal.value.code == "unauthenticated"


def test_bad_settings_name_their_source_and_never_quote_a_token(cluster, client_file):
    for text, said in [
        ("token = neap_secret", "client.toml is not valid.*neap login"),
        ('tokn = "neap_secret"', "takes `url` and `token`"),
        ('url = "head-1:7410"', "the url in .*client.toml.*https://HOST:PORT"),
        (f'url = "{cluster.read("api.url")}"\ntoken = "neap_secret"', "The token is from .*client.toml"),
        (f'url = "{cluster.url}"\ntoken = "neap_secret\\nmore"', "characters that no token has"),
    ]:
        client_file.write_text(text)
        with pytest.raises(neap.Error, match=said) as error:
            neap.job(1)
        assert "neap_secret" not in str(error.value)


@pytest.mark.parametrize("has_variables", [True, False])
def test_a_job_uses_its_own_credential(cluster, client_file, has_variables):
    client_file.write_text(f'url = "unix:{client_file.parent}/another.sock"')
    program = "import neap; print(neap.Client()._api.get('/v1/status').json()['token'])"
    bare = [] if has_variables else ["env", "-i", f"XDG_CONFIG_HOME={client_file.parents[1]}", "setsid", "--wait"]
    job = neap.Client(cluster.url).submit([*bare, sys.executable, "-c", program])
    job.wait(30)
    assert job.logs() == f"job-{job.id}\n"


@not_on_a_server
def test_a_login_node_vouches_for_an_ordinary_user(shared, client_file, monkeypatch):
    folder = shared.join("login-nodes", "login-1")
    config, path = folder / "login-node.toml", folder / "login.sock"
    settings = re.sub(r"(?m)^(socket|min_uid) .*\n", "", config.read_text())
    config.write_text(f'socket = "{path}"\nmin_uid = 1\n{settings}')
    shared.start(NEAP, "login-node", "--config", config, stderr=subprocess.DEVNULL)
    until(lambda: path.exists() and path.stat().st_mode & 0o002, "the login node")
    monkeypatch.setenv("NEAP_LOGIN_NODE_SOCKET", str(path))
    own = os.geteuid()
    if own == 0:
        with pytest.raises(neap.Unreachable, match="cannot vouch for you.*neap login"):
            neap.Client()
        for each in [shared.folder, folder]:
            each.chmod(0o711)
    # A login node never vouches for root, so root asks as another account.
    user = pwd.getpwuid(own) if own else pwd.getpwnam("daemon")
    os.seteuid(user.pw_uid)
    try:
        client = neap.Client()
    finally:
        os.seteuid(own)
    assert status_of(client)["user"] == user.pw_name


def test_a_token_without_a_pin_needs_the_authority_among_the_roots(shared, monkeypatch):
    client = neap.Client(shared.urls[0], "neap_unpinned")
    with pytest.raises(neap.Untrusted):
        status_of(client)
    monkeypatch.setenv("SSL_CERT_FILE", str(shared.folder / "ca.pem"))
    with pytest.raises(neap.ApiError) as refusal:
        status_of(client)
    assert refusal.value.code == "unauthenticated"


def test_a_pinned_token_needs_tls_and_the_servers_name(cluster, shared):
    with pytest.raises(neap.Untrusted, match="no TLS"):
        neap.Client(cluster.read("api.url"), shared.token).job(1)
    with pytest.raises(neap.Untrusted, match="mismatch.*the server's name"):
        neap.Client(shared.urls[0].replace("localhost", "127.0.0.1"), shared.token).job(1)


@pytest.mark.parametrize("shows_the_authority", [False, True])
def test_a_server_of_another_authority_is_sent_nothing(shared, tmp_path, monkeypatch, shows_the_authority):
    monkeypatch.setattr(neap._tls, "_pinned", {})
    command("init", "--dir", tmp_path / "other", "--servers", "localhost")
    chain = tmp_path / "other/coordinator/tls.pem"
    if shows_the_authority:
        chain.write_text(chain.read_text() + (shared.folder / "ca.pem").read_text())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(chain, chain.with_suffix(".key"))

    def receive(listener):
        try:
            with context.wrap_socket(listener.accept()[0], server_side=True) as stream:
                return stream.recv(1000)
        except (ssl.SSLError, ConnectionError):
            return b""

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        listener.settimeout(10)
        received = [threads.submit(receive, listener) for _ in range(1 + shows_the_authority)]
        with pytest.raises(neap.Untrusted, match="cannot trust https://localhost"):
            neap.Client(f"https://localhost:{listener.getsockname()[1]}", shared.token).job(1)
        assert not any(each.result() for each in received)


def test_the_leader_is_found_past_a_standby_and_after_it_freezes(shared):
    leader, standby = shared.urls
    client = neap.Client(f"unix:{shared.folder}/absent.sock,{standby},{leader}", shared.token)
    first = client.submit(["true"], name="failover", paused=True)
    # A standby's socket refers its caller to the leader.
    assert neap.Client(shared.sockets[1]).job(first.id).name == "failover"
    by_socket = neap.Client(shared.url)
    with frozen(shared.coordinators[0].pid):
        second = by_socket.submit(["true"], name="failover", paused=True)
    assert client.job(second.id).name == "failover"
    assert [each["id"] for each in shared.jobs_named("failover")] == [first.id, second.id]
