"""A terminal for a command that needs one: the sweep key `tty`."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import termios
import threading

ROWS, COLUMNS = 50, 200  # wide, since bars and tables cut their values to fit


def open_terminal(output: int) -> int:
    """Returns the command's end. What is written there goes on to `output`, which this closes."""
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
    modes = termios.tcgetattr(theirs)
    modes[1] &= ~termios.OPOST  # no \r before each \n
    modes[3] &= ~termios.ICANON
    modes[6][termios.VMIN] = modes[6][termios.VTIME] = 0  # nobody types, so a read ends at once
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    threading.Thread(target=_pass_on, args=(ours, output), daemon=True).start()
    return theirs


def _pass_on(source: int, output: int) -> None:
    # Once the last process has closed a terminal, Linux answers a read with an error.
    with contextlib.suppress(OSError), open(source, "rb", 0) as read, open(output, "wb") as write:
        while chunk := read.read(1 << 16):
            write.write(chunk)
            write.flush()
