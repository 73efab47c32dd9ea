"""On NFS, a trial's Python leaves alone the file that kept/ holds by a link."""

import os

import pytest

from tests.support.checkpoint_links import OLD, run


@pytest.mark.parametrize(
    ("code", "after"),
    [
        ("open('ckpt.pt', 'wb').write(b'new')", b"new"),
        ("import pathlib; pathlib.Path('ckpt.pt').resolve().write_text('new')", b"new"),
        ("import os; os.symlink('ckpt.pt', 'last'); open(b'last', 'w+').write('new')", b"new"),
        ("open('ckpt.pt', 'ab').write(b'new')", OLD + b"new"),
        ("open('ckpt.pt', 'r+b').write(b'new')", b"new" + OLD[3:]),
        ("open('ckpt.pt', 'rb').read()", OLD),
        ("import contextlib\nwith contextlib.suppress(FileExistsError): open('ckpt.pt', 'x')", OLD),
    ],
    ids=range(7),
)
def test_the_script_gets_what_it_would_by_hand_and_the_link_stays_whole(saved, code, after):
    file, kept = saved
    os.link(file, kept)
    run(file, code)
    assert (file.read_bytes(), kept.read_bytes()) == (after, OLD)
    assert file.stat().st_mode & 0o777 == 0o640


def test_only_a_file_that_kept_has_a_copy_of_is_replaced_and_the_scripts_own_links_hold(saved):
    file, kept = saved

    def is_replaced():
        before = file.stat().st_ino
        run(file, "open('ckpt.pt', 'wb').write(b'old' * 400_000)")
        return file.stat().st_ino != before

    assert not is_replaced()
    kept.write_bytes(OLD)
    assert is_replaced()
    os.link(file, file.with_name("latest.pt"))
    assert not is_replaced()


def test_writers_that_share_a_file_lose_nothing_when_it_is_linked_between_their_opens(saved):
    file, kept = saved
    saved_at = file.stat().st_mtime_ns
    run(
        file,
        f"import os; first = open('ckpt.pt', 'r+b'); os.link('ckpt.pt', {str(kept)!r})\n"
        "open('ckpt.pt', 'ab').write(b'two'); first.write(b'one'); first.close()",
    )
    assert file.read_bytes() == b"one" + OLD[3:] + b"two"
    assert (kept.read_bytes(), kept.stat().st_mtime_ns) == (OLD, saved_at)
    assert list(kept.parent.iterdir()) == [kept]
