"""A program whose state lies in two files."""

# Its save takes longer than its training, and it fails if it is given files of two saves.
SPLITTER = """
import os, sys, time, zipfile
model, optimizer, steps, gate = sys.argv[1:5]

def save(name, step):
    os.makedirs(os.path.dirname(name), exist_ok=True)
    with zipfile.ZipFile(name.format(step), "w") as archive:
        archive.writestr("step", str(step))

start = int(zipfile.ZipFile(sys.argv[5]).read("step")) if sys.argv[5:] else 0
if start:
    assert int(zipfile.ZipFile(optimizer.format(start)).read("step")) == start, "mixed"
print("from", start, flush=True)
for step in range(start + 1, int(steps) + 1):
    time.sleep(0.2)
    print(f"step={step} loss={1 / step}", flush=True)
    save(model, step)
    time.sleep(0.5)
    while step == 3 and not os.path.exists(gate):
        print("between", flush=True)
        time.sleep(0.2)
    save(optimizer, step)
"""


def sweep_of(project, arguments, **keys):
    project.write("splitter.py", SPLITTER)
    return {"command": f"python3 splitter.py {arguments}", "resume_args": "{{checkpoint}}", **keys}
