"""What the wheel, built from the sdist, holds."""

import email
import zipfile

from tests.support.helpers import ROOT


def test_the_wheel_holds_the_package_its_data_and_nothing_else(wheel):
    kinds = {".py", ".typed", ".sh", ".mk", ".yaml", ".csv", ".html", ".css", ".js"}
    expected = {
        f"{prefix}{path.relative_to(ROOT)}"
        for folder, prefix in [
            ("clustertool", ""),
            ("remote", "clustertool/_bundled/"),
            ("configs", "clustertool/_bundled/"),
        ]
        for path in (ROOT / folder).rglob("*")
        if path.suffix in kinds and "clustertool-results" not in path.parts
    }
    info = "-".join(wheel.name.split("-")[:2]) + ".dist-info"
    records = ["METADATA", "RECORD", "WHEEL", "entry_points.txt", "licenses/LICENSE"]
    expected |= {"clustertool/py.typed", *(f"{info}/{name}" for name in records)}
    with zipfile.ZipFile(wheel) as archive:
        assert sorted(archive.namelist()) == sorted(expected)
        metadata = email.message_from_bytes(archive.read(f"{info}/METADATA"))
    assert metadata["License-Expression"] == "MIT"
