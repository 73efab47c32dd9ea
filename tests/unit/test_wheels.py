"""The wheels for a master whose Python and machine are not this one's."""

import zipfile

import pytest

from clustertool.errors import ClusterToolError
from clustertool.supervisor.hosting.wheels import Platform, download_wheels

MASTER = Platform("3.10.4", "ppc64le", "2.28")
FITTING = "fast-1-cp310-cp310-manylinux2014_ppc64le.whl"


@pytest.fixture
def index(tmp_path, monkeypatch):
    def add(file, *needs):
        name, version, tag = file.removesuffix(".whl").split("-", 2)
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        lines += [f"Requires-Dist: {need}" for need in needs]
        with zipfile.ZipFile(tmp_path / file, "w") as wheel:
            wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))
            wheel.writestr(f"{name}-{version}.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", tmp_path.as_uri())
    return add


def test_they_fit_its_python_and_its_libc_and_include_what_it_alone_needs(index, tmp_path):
    needs = ["helper; platform_machine == 'ppc64le'", "absent; extra == 'more'"]
    index(FITTING, *needs, "absent; sys_platform == 'win32'")
    index("fast-2-cp310-cp310-manylinux_2_34_ppc64le.whl")
    index("fast-3-cp311-cp311-manylinux2014_ppc64le.whl")
    index("fast-4-cp310-cp310-manylinux2014_x86_64.whl")
    index("helper-1-py3-none-any.whl")
    download_wheels(["fast"], MASTER, tmp_path / "sent", 300)
    sent = sorted(path.name for path in (tmp_path / "sent").iterdir())
    assert sent == [FITTING, "helper-1-py3-none-any.whl"]


def test_one_that_does_not_exist_for_it_is_named(index, tmp_path):
    index(FITTING)
    with pytest.raises(ClusterToolError, match="No matching distribution found for fast"):
        download_wheels(["fast"], Platform("3.10.4", "ppc64le", ""), tmp_path / "sent", 300)
