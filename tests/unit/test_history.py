"""The agent's reader of attempts' records."""

import json
from pathlib import Path

import pytest

from agent.attempt.claims import CLAIMS
from agent.node import history
from agent.scope import Scope


def test_an_unreadable_result_is_an_error_only_where_whole_storages_are_read(tmp_path, monkeypatch):
    sweep = tmp_path / "sweeps/s"
    claim = {"origin": {"node": "n", "fence": 0}, "version": "v"}
    for path, record in ((sweep / CLAIMS / "t/1", claim), (sweep / "t/result-1.json", {"exit": 0})):
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(record))
    read_bytes, sent = Path.read_bytes, []

    def refuse_results(path):  # since root may read any file
        if path.name == "result-1.json":
            raise PermissionError(path)
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", refuse_results)
    monkeypatch.setattr(history, "send_message", sent.append)
    request = {"storages": [], "sweep_folders": [], "known": [], "others": []}
    history.read_history(Scope("c", "n"), request | {"sweep_folders": [str(sweep)]})
    assert [(one["trial"], one["result"]) for one in sent if "trial" in one] == [("t", None)]
    with pytest.raises(PermissionError):
        history.read_history(Scope("c", "n"), request | {"storages": [str(tmp_path)]})
