"""Requests as the agent's functions get them."""

import json

import msgspec

from clustertool.nodes.protocol import FinishTemplate, Shell


def on_the_wire(message):
    return json.loads(json.dumps(msgspec.to_builtins(message)))


def template_request(template, before=()):
    places = {"template": str(template), "work": "work", "code": "code"}
    links = {"data": {}, "copies": [], "optional_links": {}}
    shell = Shell(activate="", env={}, timeout_s=60)
    return on_the_wire(FinishTemplate(**places, **links, before=list(before), shell=shell))
