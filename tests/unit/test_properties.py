"""Seeded properties of the small languages that we read. The seed is set in conftest.py."""

import contextlib
import csv
import io
import itertools
import json
import os
import re
import socket
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.gang.wire import Wire
from agent.metrics.parser import MetricReader
from clustertool import InputError
from clustertool.config.command import read_command
from clustertool.config.hosts import hosts_of
from clustertool.config.item import Item
from clustertool.config.sweep_file import read_sweep
from clustertool.model.host_ranges import expand, fold, names_in
from clustertool.model.space import texts
from clustertool.nodes.protocol import PROTOCOL, ExecCommand, RunCommand, Serve
from clustertool.ssh.session import MarkerFinder
from tests.support.agent_requests import on_the_wire
from tests.support.helpers import ROOT

ANY_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"), max_size=12)
SHELL_TEXT = ANY_TEXT | st.text("a *?'\"`$(){}[]\\;&|<>#!~\n\t-=", max_size=12)
CUTS = st.lists(st.integers(0, 300), max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(ANY_TEXT, inner, max_size=3),
    max_leaves=6,
)


def pieces(data, cuts):
    edges = [0, *sorted(cuts), None]
    return [data[start:end] for start, end in itertools.pairwise(edges) if data[start:end]]


def soup(*words):
    return st.lists(st.sampled_from(words), max_size=14).map("".join)


def item(text):
    return Item(text, "f:1", "key", quoted=True)


SPANS = st.lists(
    st.tuples(st.integers(0, 120), st.integers(0, 4), st.integers(1, 4)), min_size=1, max_size=3
)


@given(st.lists(st.tuples(st.sampled_from(["gpu", "-r", ".n"]), SPANS), min_size=1, max_size=2))
def test_a_range_names_the_hosts_that_bash_would(parts):
    ours, theirs = "h", "h"
    for head, spans in parts:
        ends = [(f"{first:0{width}}", f"{first + more:0{width}}") for first, more, width in spans]
        ours += f"{head}[{','.join(map('-'.join, ends))}]"
        braces = ",".join(f"{{{first}..{last}}}" for first, last in ends)
        theirs += head + (f"{{{braces}}}" if ends[1:] else braces)
    names = subprocess.check_output(["bash", "-c", f"echo {theirs}"], text=True).split()
    assert expand(ours) == names
    assert sorted(names_in(fold(set(names)))) == sorted(set(names))


@given(st.sets(st.tuples(st.ip_addresses(), st.sampled_from([None, "me"]), st.booleans())))
@settings(max_examples=50)
def test_any_address_is_a_host_that_can_be_selected(entries):
    names = []
    for address, user, has_port in entries:
        host = f"[{address}]" if address.version == 6 and has_port else str(address)
        names.append(f"{user}@" * bool(user) + host + ":2222" * has_port)
        (read,) = hosts_of(item(names[-1]))
        assert (read.host, read.user, read.port) == (str(address), user, 2222 if has_port else None)
    assert sorted(names_in(fold(names))) == sorted(names)


@given(soup(*"a0[]-,:@% .", "99", "::", "[1-3]", "٣"))
def test_any_other_text_is_hosts_or_is_refused(text):
    with contextlib.suppress(InputError):
        for host in hosts_of(item(text)):
            assert re.fullmatch(r"[\w:][\w:.%+-]*", host.host)  # never an option of ssh


PLACES = {  # how a word is written, and what bash makes of it
    "{{v}}": "V",
    "'a \"{{v}}'": 'a "V',
    '"a \'{{v}}\\""': "a 'V\"",
    "$'\\'{{v}}\\t'": "'V\t",
    "\\'": "'",
    "'#'": "#",
    "'$('": "$(",
    '"$(printf %s "{{v}}" \'{{v}}\' {{v}} .)"': "VVV.",
    "$((1 + 1))": "2",
    "${unset:-x}": "x",
    "\\\n''": "",
}


@given(
    SHELL_TEXT,
    st.lists(st.lists(st.sampled_from(list(PLACES)), min_size=1, max_size=4), min_size=1),
)
@settings(max_examples=60)
def test_any_value_arrives_exactly_in_any_mixture_of_quotes(tmp_path_factory, value, words):
    folder = tmp_path_factory.mktemp("bash")
    command = read_command(item(r"printf '%s\0' " + " ".join(map("".join, words))), ["v"], [])
    expected = ["".join(PLACES[part] for part in word).replace("V", value) for word in words]
    for script, env in (command.script({"v": value}), (command.filled({"v": value}, {}), {})):
        said = subprocess.check_output(["bash", "-c", script], env=os.environ | env, cwd=folder)
        assert said.decode().split("\0")[:-1] == expected
    assert not os.listdir(folder)


@given(
    st.lists(SHELL_TEXT.map(lambda text: f"<{text}>".replace("\r", "")), min_size=2, max_size=2),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_cell_of_a_table_is_read_as_it_was_written(
    tmp_path_factory, row, delimiter, quoting, encoding
):
    path, text = tmp_path_factory.mktemp("csv") / "t.csv", io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([["a", "b"], row])
    path.write_bytes(text.getvalue().encode(encoding))
    (setting,) = read_sweep({"command": "ls", "trials": path}).space.combinations()
    assert list(texts(setting).values()) == row


UNITS = {86400: "d day Days", 3600: "h H hr hours", 60: "m min minutes", 1: "s sec seconds"}


@given(st.dictionaries(st.sampled_from(list(UNITS)), st.integers(1, 9999), min_size=1), st.data())
def test_a_duration_is_the_sum_of_its_parts(tenths, data):
    text = ""
    for unit in sorted(tenths, reverse=True):
        amount = data.draw(st.sampled_from([f"{tenths[unit] / 10}", f"{tenths[unit]}e-1"]))
        space, word = (data.draw(st.sampled_from(s)) for s in (["", " "], UNITS[unit].split()))
        text += amount + space + word + space
    assert item(text).duration_s(0) == pytest.approx(sum(u * n / 10 for u, n in tenths.items()))


@given(soup(*"019._e-+, :smhd", "ms", "inf", "nan", "e999", "٣"))
@settings(max_examples=300)
def test_any_other_text_is_a_sane_duration_or_is_refused(text):
    with contextlib.suppress(InputError):
        assert 0 < item(text).duration_s(0) < 1e11
        assert not re.search(r"ms|[,:٣]|inf|nan|(?<!e)-", text)


METRICS = st.dictionaries(
    st.sampled_from(["loss", "val_loss", "eval/acc", "top-1", "lr", "a.b", "Acc@5"]),
    st.floats() | st.integers(-(10**9), 10**9).map(float),
    min_size=1,
)
PRINTERS = [
    json.dumps,
    repr,
    lambda values: f"INFO:root: {json.dumps(values)}",
    lambda values: " ".join(f"{name}={value}" for name, value in values.items()),
    lambda values: " - ".join(f"{name}: {value:.17e}" for name, value in values.items()),
    lambda values: ", ".join(f"\x1b[1m{name}\x1b[0m = {value}" for name, value in values.items()),
]


def rows_in(chunks):
    reader = MetricReader("val_loss")
    rows = [*(row for chunk in chunks for row in reader.feed(chunk)), *reader.finish()]
    return [{name: repr(value) for name, value in row.items()} for row in rows]


@given(st.lists(st.tuples(METRICS, st.sampled_from(PRINTERS)), max_size=4), CUTS, st.booleans())
def test_printed_metrics_are_read_exactly_however_the_output_is_cut(lines, cuts, is_crlf):
    output = ("\r\n" if is_crlf else "\n").join(show(values) for values, show in lines).encode()
    expected = [{name: repr(value) for name, value in values.items()} for values, _ in lines]
    assert rows_in(pieces(output, cuts)) == expected


@given(soup(*"{}[]()'\":=,/%| \n-e.01", "val_loss", "epoch", "acc", "9" * 400, "nan", "é"), CUTS)
@settings(max_examples=300)
def test_any_other_output_is_read_alike_however_it_is_cut(text, cuts):
    output = text.encode() + b"\xff"
    assert rows_in(pieces(output, [cut % len(output) for cut in cuts])) == rows_in([output])


@given(st.binary(max_size=40), st.binary(max_size=40), CUTS)
def test_the_marker_is_found_after_any_login_noise(noise, talk, cuts):
    marker = b"\x1e0123456789abcdef"
    noise += marker[: len(noise) % len(marker)]
    cutter, stream = MarkerFinder(marker), noise + marker + talk
    before = b"".join(map(cutter.before, pieces(stream, [cut % len(stream) for cut in cuts])))
    assert (before, cutter.after) == (noise, talk)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    words = [sys.executable, "-IB", ROOT / "remote", "serve", "test-1", "node"]
    env = os.environ | {"HOME": str(tmp_path_factory.mktemp("node"))}
    with subprocess.Popen(words, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["protocol"] == PROTOCOL
        serve = Serve(
            generation=0, storage="", hung_s=0, metadata=None, origin=None, slurm_poll_s=0
        )
        os.write(process.stdin.fileno(), json.dumps(on_the_wire(serve)).encode() + b"\n")
        assert json.loads(process.stdout.readline())["tickets"] == {}
        yield process


@given(
    st.lists(st.tuples(SHELL_TEXT, st.binary(max_size=20), st.integers(0, 255)), max_size=3), CUTS
)
@settings(max_examples=50)
def test_the_agent_keeps_commands_apart_whatever_they_hold(agent, commands, cuts):
    requests, expected = "", {}
    for number, (text, data, status) in enumerate(commands):
        data += b'\n{"exec_id": 0, "event": "done"}\n'  # output that looks like the protocol
        escaped = "".join(f"\\x{byte:02x}" for byte in data)
        script = f"printf %s \"$TEXT\" >&2; printf '{escaped}'; exit {status}"
        run = ExecCommand(number, RunCommand(script, {"TEXT": text}, 1 << 20))
        requests += json.dumps(on_the_wire(run)) + "\n"
        expected[number] = {"stdout": data, "stderr": text.encode(), "result": status}
    for piece in pieces(requests.encode(), cuts):
        os.write(agent.stdin.fileno(), piece)
    heard = {number: {"stdout": b"", "stderr": b""} for number in expected}
    while not all("result" in one for one in heard.values()):
        message = json.loads(agent.stdout.readline())
        if message["event"] == "done":
            heard[message["exec_id"]]["result"] = message["result"]
        elif "size" in message:
            heard[message["exec_id"]][message["stream"]] += agent.stdout.read(message["size"])
    assert heard == expected


@given(st.lists(st.tuples(JSON, st.binary(max_size=20)), max_size=4))
@settings(max_examples=50)
def test_runners_exchange_any_messages_and_files(tmp_path_factory, parcels):
    path = tmp_path_factory.mktemp("wire") / "file"
    with socket.create_server(("127.0.0.1", 0)) as server:
        sender = Wire(socket.create_connection(server.getsockname()), 60)
        receiver = Wire(server.accept()[0], 60)
    for value, data in parcels:
        path.write_bytes(data)
        sender.say(value=value)
        with path.open("rb") as file:
            sender.send_file(file, len(data))
    sender.close()
    for value, data in parcels:
        assert receiver.hear(60) == {"value": value}
        receiver.receive_file(copy := io.BytesIO(), len(data))
        assert copy.getvalue() == data
    assert (receiver.hear(60), receiver.is_open) == (None, False)
