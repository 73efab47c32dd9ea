"""What a check found, and the report that says so. No I/O."""

from __future__ import annotations

from msgspec import Struct

from clustertool.model.text import duration, plain

HELD, FAILED, NOT_REACHED = "held", "failed", "not reached"


class Finding(Struct, frozen=True):
    name: str
    assumption: str
    result: str = NOT_REACHED
    detail: str = ""
    seconds: float | None = None


class Report(Struct, frozen=True, kw_only=True):
    """All of it is fit to pass on."""

    setting: dict[str, str]  # the versions, the region, the type and the image
    findings: list[Finding]
    interrupted: str = ""  # by this signal
    cleaned_up: bool = False

    @property
    def ok(self) -> bool:
        return self.cleaned_up and all(finding.result == HELD for finding in self.findings)

    @property
    def summary(self) -> str:
        results = [finding.result for finding in self.findings]
        counts = ", ".join(f"{results.count(one)} {one}" for one in (HELD, FAILED, NOT_REACHED))
        stop = f" It was stopped by {self.interrupted}." if self.interrupted else ""
        end = "Nothing is left in AWS." if self.cleaned_up else "The clean-up has not finished."
        return f"Assumptions: {counts}.{stop} {end}"


def markdown(report: Report) -> str:
    rows = [
        (one.result, f"`{one.name}`", one.assumption, one.detail, duration(one.seconds))
        for one in report.findings
    ]
    table = [("Result", "Name", "Assumption", "Seen", "Took"), ("---",) * 5, *rows]
    lines = [
        *("# clustertool on AWS", "", report.summary, ""),
        *(f"- {name}: {value}" for name, value in report.setting.items()),
        "",
        *(
            "| " + " | ".join(plain(cell).replace("|", "\\|") for cell in row) + " |"
            for row in table
        ),
    ]
    return "\n".join(lines) + "\n"
