"""A light training script that knows nothing of how it is run, and keeps an audit of its own.

trainee.py SEED STEPS STEP_SECONDS AUDIT_FOLDER [--resume FILE]

Its final `digest` is right only if every step was done once, in order. The seed picks its habits:
one file overwritten in place or numbered files, as a zip (like torch.save) or a bare pickle.
"""

import fcntl
import io
import os
import pickle
import socket
import sys
import time
import zipfile

SAVE_EVERY = 5


def advance(digest, step):
    return (digest * 31 + step) % 1_000_003


def digest_after(seed, steps):
    for step in range(1, steps + 1):
        seed = advance(seed, step)
    return seed


def save(path, state, pause_s):
    data = pickle.dumps((state, os.urandom(4096)))
    if path.endswith(".pt"):
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            archive.writestr("archive/data.pkl", data)
        data = packed.getvalue()
    with open(path, "wb", buffering=0) as file:  # slowly and not by rename, so that faults tear it
        file.write(data[:2000])
        time.sleep(pause_s)
        file.write(data[2000:])


def load(path):
    with (
        zipfile.ZipFile(path).open("archive/data.pkl")
        if path.endswith(".pt")
        else open(path, "rb") as file
    ):
        return pickle.load(file)[0]


def main(seed, steps, step_s, audit_folder, resume):
    def audit(text):
        with open(f"{audit_folder}/{seed}", "a") as file:
            file.write(f"{text} {socket.gethostname()}\n")

    lock = os.open(".writer", os.O_CREAT | os.O_WRONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        audit("second-writer 0")
        raise
    try:
        done, digest = load(resume) if resume else (0, seed)
    except Exception:
        audit("torn 0")
        raise
    audit(f"began {done}")
    for step in range(done + 1, steps + 1):
        time.sleep(step_s)
        digest = advance(digest, step)
        print(f"step={step} digest={digest}")
        audit(f"step {step}")
        if step % SAVE_EVERY == 0:
            name = f"step-{step}" if seed % 2 else "ckpt"
            save(name + (".pkl" if seed % 4 > 1 else ".pt"), (step, digest), step_s)
            audit(f"saved {step}")


if __name__ == "__main__":
    seed, steps, step_s, audit_folder, *rest = sys.argv[1:]
    main(int(seed), int(steps), float(step_s), audit_folder, rest[-1] if rest else None)
