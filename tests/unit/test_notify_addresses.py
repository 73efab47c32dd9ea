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
from clustertool.supervisor.notify import send
from clustertool.supervisor.notify.message import Message
from tests.support.webhook import TOKEN, Webhook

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
