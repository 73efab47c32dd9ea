"""The cause of a failure under the real torchrun."""

import pytest


def test_torchruns_own_report_does_not_hide_the_cause(project, advised):
    pytest.importorskip("torch")
    project.write("t.py", "import nosuch")
    assert "has no `nosuch`" in advised("python -m torch.distributed.run --standalone t.py")
