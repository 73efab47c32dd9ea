"""The key `notify`, and what reaches each kind of address. All are stand-ins on loopback."""

import base64
import email
import email.policy
import io
import json
import logging
import socket
import socketserver
import threading

import msgspec
import pytest

from clustertool.config.cluster_file import ClusterConfig, read_cluster
from clustertool.config.notify import file_without_addresses, without_addresses
from clustertool.errors import InputError
from clustertool.nodes.ship.snapshots import Snapshots
from clustertool.nodes.ship.workdir import list_workdir
from clustertool.supervisor.notify import send
from clustertool.supervisor.notify.message import Message
from tests.support.webhook import TOKEN, Webhook, holders_of

URL = f"https://hooks.example/{TOKEN}"
MESSAGE = Message(event="done", cluster="lab", text="lab: s is done\nin <module> & <b>x</b>")


@pytest.fixture
def log():
    """What reaches the supervisor's log. `caplog` also hears loggers that do not propagate."""
    logging.root.addHandler(handler := logging.StreamHandler(io.StringIO()))
    yield handler.stream
    logging.root.removeHandler(handler)


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "cluster.yaml").write_text(f"name: lab\nprovider: local\n{text}\n")
        return read_cluster(tmp_path / "cluster.yaml")

    return read


@pytest.mark.parametrize(
    "text",
    [
        f"notify: {URL}  # was {URL}",
        f"notify: [$HOOK, '{URL}', {URL}/2, '{URL}']",
        f"notify:\n  urls:\n    - {URL}\n    - ${{HOOK}}\n  events: [done, Failed]",
        f'notify: "https:\\/\\/hooks.example\\/{TOKEN}"',
        f"notify: >\n  {URL}",
        f"# notify: {URL}/old\nnotify: {URL}",
        f"# The lab's: slack://{TOKEN}/a\nnotify: {URL}  # or ntfy://{TOKEN}",
        f"notify:\n  urls:\n    - {URL}\n#    - ntfy://{TOKEN}\n\n  # - tgram://{TOKEN}/1",
    ],
)
def test_neither_the_configuration_nor_the_file_that_travels_has_the_address(read, text, tmp_path):
    config = read(text)
    assert URL in config.secrets_here().values()
    assert TOKEN not in f"{config} {msgspec.json.encode(config)}"
    assert msgspec.json.decode(msgspec.json.encode(config), type=ClusterConfig) == config
    shipped = without_addresses((tmp_path / "cluster.yaml").read_text())
    assert TOKEN not in shipped
    attached = read(shipped.split("\n", 2)[2])
    assert (attached, attached.secrets_here()) == (config, {})


def test_an_address_that_is_commented_out_stays_here_but_other_comments_are_left_alone():
    text = (
        "name: a  # https://wiki.lab/a\nprovider: ssh\n# data:\n#   images: s3://bucket/images\n"
        "# notify: {}  # as init writes it\nhosts: [a]\n# See https://wiki.lab/gpus\n"
    )
    assert without_addresses(text.format(f"ntfy://{TOKEN}")) == text.format("***")
    for harmless in ("https://hooks.example/x", "$HOOK"):
        assert without_addresses(text.format(harmless)) == text.format(harmless)


def test_an_editor_s_copy_of_the_cluster_file_is_shipped_without_the_address(read, tmp_path):
    config = read(f"notify: {URL}")
    text = (tmp_path / "cluster.yaml").read_bytes()
    for name in ("cluster.yaml~", "cluster.yaml.bak", "#cluster.yaml#", "other.yml"):
        (tmp_path / name).write_bytes(text)
    (tmp_path / ".cluster.yaml.swp").write_bytes(b"b0VIM \xff\0" + text.replace(b"\n", b"\0"))
    Snapshots(tmp_path / "kept").take(config, list_workdir(config))
    assert holders_of("$CLUSTERTOOL_NOTIFY_1", tmp_path / "kept")
    assert not holders_of(TOKEN, tmp_path / "kept")


def test_only_cluster_files_are_changed_and_a_broken_one_too():
    for other in (f"notify: {URL}\nlr: 1\n".encode(), b"notify: [://\n", b"\xff notify ://"):
        assert file_without_addresses(other) == other
    ours = f"name: a\nprovider: ssh\nnotify: {URL}\n"
    for content in (ours.encode("utf-16"), f"{ours}hosts: [\n".encode()):
        assert TOKEN not in file_without_addresses(content).decode()


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (f"hooks.example/{TOKEN}", "entry 1 of `notify` must be an address"),
        (f"https://x/{TOKEN}/$KEY", "variable inside an address"),
        (f"{{url: {URL}}}", "unknown key `notify.url`"),
        (f"\n  {URL}: done", "an address as a key"),
        (f"{{urls: {URL}, events: [finished]}}", "cannot be `finished`"),
        (f"{{urls: $A, events: [{URL}]}}", "Move it to `notify.urls`"),
        (f"{{urls: {URL}, events: []}}", "is empty"),
        (f"[[{URL}]]", "must be text"),
        ("$UNSET_HOOK", r"names \$UNSET_HOOK, which is not set"),
        (f"https:///{TOKEN}", "address 1: it is no web address"),
        (f"[{URL}, 'https://x:port/{TOKEN}']", "address 2: it is no web address"),
        (f"discord://{TOKEN}", "a part is missing"),
    ],
)
def test_a_bad_address_is_explained_but_not_quoted(read, text, why, log):
    def check():
        config = read(f"notify: {text}")
        send.check_addresses(config, config.secrets_here())

    with pytest.raises(InputError, match=why) as refusal:
        check()
    assert TOKEN not in f"{refusal.value} {log.getvalue()}"


@pytest.mark.parametrize(
    ("address", "service"),
    [
        ("https://hooks.slack.com/services/T1/B2/abc", "Slack"),
        (f"https://discord.com/api/webhooks/123/{TOKEN}", "Discord"),
        ("https://ntfy.sh/topic", "ntfy"),
        ("https://chat.googleapis.com/v1/spaces/A/messages?key=k&token=t", "Google Chat"),
        ("https://hooks.example/notify/abc", None),  # which Apprise would take for its own server
        ("https://hooks.slack.com.example/services/T1/B2/abc", None),
    ],
)
def test_a_pasted_webhook_is_spoken_to_in_its_own_format(address, service):
    chosen = send._service_for(address)  # which contacts nothing
    assert (chosen and chosen.service_name) == service


def test_a_plain_address_gets_json_and_may_have_a_password():
    with Webhook() as hook:
        send.send(hook.url.replace("://", "://me:p%40ss@"), MESSAGE)
    (request,) = hook.taken
    assert (request.path, json.loads(request.body)["best"]) == (f"/hooks/{TOKEN}", None)
    assert request.headers["Content-Type"] == "application/json"
    assert base64.b64decode(request.headers["Authorization"].split()[1]) == b"me:p@ss"


def test_the_user_s_netrc_is_not_sent_to_a_plain_address(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password private\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with Webhook() as hook:
        send.send(hook.url, MESSAGE)
    assert "Authorization" not in hook.taken[0].headers


def test_messages_go_through_the_proxy_and_one_that_fails_is_named(monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.delenv("NO_PROXY", raising=False)
    with Webhook() as hook:
        with Webhook() as proxy:
            monkeypatch.setenv("http_proxy", f"http://{proxy.place}")
            for address in (hook.url, f"ntfy://{hook.place}/{TOKEN}"):
                send.send(address, MESSAGE)
        assert (len(proxy.taken), hook.taken) == (2, [])
        assert "X-Icon" not in proxy.taken[1].headers  # which a phone would fetch from elsewhere
        with pytest.raises(send.DeliveryError, match=r"the proxy .* cannot be reached"):
            send.send(hook.url, MESSAGE)


def test_each_failure_is_told_without_the_address(monkeypatch, log):
    monkeypatch.setattr(send, "SILENCE_S", 1)
    with (
        Webhook(status=302) as moved,
        Webhook(status=403) as refusing,
        Webhook(status=None) as hanging,
        socket.socket() as closed,
    ):
        closed.bind(("127.0.0.1", 0))
        addresses = {
            "HTTP 302, a redirect": moved.url,
            "ntfy answered with HTTP 403": f"ntfy://{refusing.place}/{TOKEN}",
            "ntfy answered with HTTP 302": f"ntfy://{moved.place}/{TOKEN}",
            "no answer in 1s": hanging.url,
            "(Connection refused)": f"http://127.0.0.1:{closed.getsockname()[1]}/{TOKEN}",
        }
        problems = send.send_to_each(addresses, MESSAGE)
    assert [problem for wanted, problem in problems.items() if wanted not in problem] == []
    assert TOKEN not in f"{problems} {log.getvalue()}"


def test_mail_has_a_subject_and_the_text_as_it_was_written():
    mails = []

    class Smtp(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"220 here\r\n")
            for line in self.rfile:
                if line.upper().startswith(b"DATA"):
                    self.wfile.write(b"354 go on\r\n")
                    mails.append(b"".join(iter(self.rfile.readline, b".\r\n")))
                self.wfile.write(b"221 bye\r\n" if line[:4].upper() == b"QUIT" else b"250 ok\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Smtp) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        port = server.server_address[1]
        send.send(f"mailto://127.0.0.1:{port}?from=a@lab.example&to=b@lab.example", MESSAGE)
    mail = email.message_from_bytes(*mails, policy=email.policy.default)
    assert mail["Subject"] == "lab: s is done"
    assert (mail.get_content_type(), mail.get_content().strip()) == (
        "text/plain",
        "in <module> & <b>x</b>",
    )
