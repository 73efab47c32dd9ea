"""A cloud's own words, for the messages that all clouds share."""

from __future__ import annotations

from msgspec import Struct


class Terms(Struct, frozen=True, kw_only=True):
    cloud: str  # as in "AWS has no spot capacity"
    compute: str  # as in "EC2 does not list it yet"
    storage: str  # as in "written to EFS"
    secrets: str  # as in "gone from SSM"
    example_region: str
    instance_id: str  # a pattern
    choose_account: str = "Use those of that account."
    allow_prices: str = "Allow reading its prices"
