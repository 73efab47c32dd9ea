"""clustertool/nodes/protocol.py and remote/agent/protocol.py describe the same messages.

mypy holds each side's code to its own description, so this is what ties the two together.
"""

import importlib
import json
import subprocess
import sys
import typing

import msgspec
import pytest
from msgspec import inspect as info

import agent
from agent import protocol as theirs
from agent.main import MODES
from clustertool.bundled import bundled
from clustertool.nodes import protocol as ours

STARTED_BY_SLURM = {"job", "rank"}  # one agent sends their requests to another
ANY, OPAQUE, NULL = "anything", "any object", "null"
SCALARS = {
    info.AnyType: ANY,
    info.NoneType: NULL,
    info.BoolType: "bool",
    info.IntType: "int",
    info.FloatType: "float",
    info.StrType: "str",
    info.BytesType: "str",
    info.EnumType: "str",
}


class Object(dict):
    """Each field's shape, by name."""

    optional = frozenset()


def shape_of(kind, is_sent):
    """What JSON the type stands for, to the side that sends it or to the one that reads it."""

    def shape(kind):
        match kind:
            case info.UnionType():
                return ("one of", *sorted(map(shape, kind.types), key=lambda one: one == NULL))
            case info.LiteralType():
                return ("literal", set(kind.values))
            case info.TupleType():
                return ("tuple", *map(shape, kind.item_types))
            case info.CollectionType():
                return ("list", shape(kind.item_type))
            case info.DictType():
                return OPAQUE if shape(kind.value_type) == ANY else ("map", shape(kind.value_type))
            case info.StructType() | info.TypedDictType():
                found = Object({field.encode_name: shape(field.type) for field in kind.fields})
                is_struct = isinstance(kind, info.StructType)
                if not (is_struct and is_sent) or kind.cls.__struct_config__.omit_defaults:
                    found.optional = {f.encode_name for f in kind.fields if not f.required}
                if is_struct and kind.tag:
                    found[kind.tag_field] = ("literal", {kind.tag})
                return found
        return SCALARS[type(kind)]

    return shape(info.type_info(kind))


def differences(sent, read, path):
    if OPAQUE in (sent, read) and all(map(is_object, (sent, read))):
        return
    if isinstance(sent, Object) and isinstance(read, Object):
        yield from (f"{path}.{name} is on one side only" for name in sent.keys() ^ read.keys())
        yield from (f"{path}.{name} may be left out" for name in sent.optional - read.optional)
        for name in sent.keys() & read.keys():
            is_null_if_absent = name in sent.optional and read[name] == ("one of", sent[name], NULL)
            if not is_null_if_absent:
                yield from differences(sent[name], read[name], f"{path}.{name}")
    elif isinstance(sent, tuple) and isinstance(read, tuple) and len(sent) == len(read):
        for one, other in zip(sent, read, strict=True):
            yield from differences(one, other, path)
    elif sent != read:
        yield f"{path} is sent as {sent} and read as {read}"


def is_object(shape):
    return shape == OPAQUE or isinstance(shape, Object) or shape[0] == "map"


def problems(sender, reader, name):
    return sorted(differences(shape_of(sender, True), shape_of(reader, False), name))


def members(union):
    return {kind.__name__: kind for kind in typing.get_args(union) or [union]}


def signature_of(mode):
    """The types of its function's request and result, which exist only for mypy in its module."""
    module, name = MODES[mode]
    written = getattr(importlib.import_module(f"agent.{module}"), name).__annotations__
    return [eval(written[part], vars(theirs)) for part in ("request", "return")]


REQUESTS = {kind.mode: kind for base in (ours.Call, ours.Stream) for kind in base.__subclasses__()}


def sent_by_agent():
    streamed = [ours.answer_type(kind) for kind in ours.Stream.__subclasses__()]
    others = [ours.CallResult, ours.CallFailure, ours.Serving, ours.Missing, ours.PackHeader]
    return {
        n: kind
        for one in (ours.ServerEvent, *streamed, *others)
        for n, kind in members(one).items()
    }


def test_both_sides_know_the_same_modes_and_messages():
    assert ours.PROTOCOL == agent.PROTOCOL
    assert REQUESTS.keys() == MODES.keys() - STARTED_BY_SLURM
    assert members(ours.ServerRequest).keys() == members(theirs.ServerRequest).keys()
    assert members(ours.ServerEvent).keys() == members(theirs.ServerEvent).keys()
    assert {"Greeting", *sent_by_agent()} == members(theirs.Outgoing).keys()


@pytest.mark.parametrize("mode", MODES)
def test_both_sides_agree_on_a_modes_request_and_result(mode):
    request, result = signature_of(mode)
    assert typing.is_typeddict(request)
    if call := REQUESTS.get(mode):
        expected = ours.answer_type(call) if issubclass(call, ours.Call) else None
        assert problems(call, request, call.__name__) + problems(result, expected, "result") == []


@pytest.mark.parametrize("name", members(ours.ServerRequest))
def test_both_sides_agree_on_a_request_to_the_resident_agent(name):
    assert problems(getattr(ours, name), getattr(theirs, name), name) == []


@pytest.mark.parametrize("name", sent_by_agent())
def test_both_sides_agree_on_what_the_agent_sends(name):
    assert problems(getattr(theirs, name), getattr(ours, name), name) == []


@pytest.mark.parametrize(
    ("fields", "is_total", "found"),
    [
        ({"gone": list[str], "problems": dict[str, str]}, True, None),
        ({"gone": list[str]}, True, ".problems is on one side only"),
        ({"gone": list[int], "problems": dict[str, str]}, True, ".gone is sent as int"),
        ({"gone": list[str] | None, "problems": dict[str, str]}, True, ".gone is sent as ('one"),
        ({"gone": list[str], "problems": dict[str, str]}, False, ".gone may be left out"),
    ],
)
def test_the_comparison_notices_a_changed_field(fields, is_total, found):
    said = problems(typing.TypedDict("Changed", fields, total=is_total), ours.PackHeader, "")
    assert said[0].startswith(found) if found else said == []


def test_the_agent_does_not_load_its_protocol():
    modules = ", ".join(f"agent.{module}" for module, _ in MODES.values())
    check = f"import sys, {modules}; sys.exit('agent.protocol' in sys.modules)"
    subprocess.run([sys.executable, "-SBc", check], cwd=bundled("remote"), check=True)


def test_a_failure_of_the_agent_has_a_code(tmp_path):
    request = ours.CheckStorage({str(tmp_path / "absent"): "a test"})
    done = subprocess.run(
        [sys.executable, "-ISB", bundled("remote"), request.mode, "c", "n"],
        input=msgspec.json.encode(request) + b"\n",
        capture_output=True,
    )
    failure = msgspec.convert(json.loads(done.stdout.splitlines()[-1]), ours.CallFailure)
    assert failure.code == "agent_failed"
    assert "does not exist" in failure.error
