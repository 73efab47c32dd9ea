"""A `data` source in S3, read with the credentials of wherever the supervisor runs."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from clustertool.errors import NodeError
from clustertool.nodes.ship.mirror import Reader
from clustertool.nodes.ship.workdir import Entry
from clustertool.providers.aws.api import Api, AwsError, translated

PART_BYTES = 8 << 20
PARTS_AHEAD = 16  # S3 is slow for one request, and quick for many at once


def split_url(url: str) -> tuple[str, str]:
    bucket, _, path = url.removeprefix("s3://").partition("/")
    return bucket, path.rstrip("/")


def list_s3(api: Api, url: str, most: int | None = None) -> tuple[list[Entry], str, str]:
    """The files, what their keys start with, and the file's name if `url` is one object."""
    bucket, path = split_url(url)

    def listed(prefix: str, most: int | None) -> dict[str, tuple[str, int]]:
        paging = {"MaxItems": most, "PageSize": most}
        found = api.all(
            "s3:ListBucket", "Contents", Bucket=bucket, Prefix=prefix, PaginationConfig=paging
        )
        return {one["Key"]: (one["ETag"], one["Size"]) for one in found}

    start, file = f"{path}/".lstrip("/"), ""
    objects = listed(start, most)
    if not objects and path in (exact := listed(path, 1)):
        file = path.rpartition("/")[2]
        objects, start = exact, path.removesuffix(file)
    if not objects:
        raise NodeError(f"{url} holds nothing. Check the path under `data`")
    entries = []
    for key, (version, size) in objects.items():
        name = key.removeprefix(start)
        if name and {"", ".", ".."} & set(name.removesuffix("/").split("/")):
            raise NodeError(f"s3://{bucket}/{key} cannot be a file's name. Rename it")
        if name:
            is_folder = name.endswith("/")
            entries.append(
                Entry(name[:-1], "folder") if is_folder else Entry(name, "file", version, size)
            )
    return entries, start, file


def open_s3(url: str) -> tuple[list[Entry], Reader, str]:
    try:
        api = Api(None)
        entries, start, file = list_s3(api, url)
    except AwsError as error:
        raise NodeError(f"could not list {url}: {error}") from None

    def part(entry: Entry, offset: int) -> bytes:
        last = min(offset + PART_BYTES, entry.size) - 1
        try:
            reply = api.call(
                "s3:GetObject",
                Bucket=split_url(url)[0],
                Key=start + entry.path,
                Range=f"bytes={offset}-{last}",
                IfMatch=entry.version,  # or one file could be pieced together from two versions
            )
            with translated("s3:GetObject"):
                return bytes(reply["Body"].read())
        except AwsError as error:
            raise NodeError(f"could not read {entry.path} in {url}: {error}") from None

    def read(wanted: list[tuple[Entry, int]]) -> Iterator[bytes]:
        ahead = collections.deque[Future[bytes]]()
        with ThreadPoolExecutor(PARTS_AHEAD) as threads:
            for entry, first in wanted:
                for offset in range(first, entry.size, PART_BYTES):
                    ahead.append(threads.submit(part, entry, offset))
                    if len(ahead) == PARTS_AHEAD:
                        yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    return entries, read, file
