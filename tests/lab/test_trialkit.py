"""trialkit alone, with real torch, signals and loader workers."""

import argparse
import collections
import math
import os
import random
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy
import pytest
import torch

import trialkit
from agent.metrics.parser import MetricReader
from tests.support.helpers import ROOT, wait_until


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "remote"))
    for name in [name for name in os.environ if name.startswith("CLUSTERTOOL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def start():
    """Runs a script in a process group of its own."""
    started = []

    def start(source, *flags, **env):
        Path("script.py").write_text(textwrap.dedent(source))
        process = subprocess.Popen(
            [sys.executable, "-u", *flags, "script.py"],
            env=os.environ | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        started.append(process)
        return process

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def names(folder="checkpoints"):
    return sorted(os.listdir(folder))


def test_the_agent_reads_exactly_what_was_reported(capsys):
    loss = torch.tensor([0.25], requires_grad=True) * 1
    trialkit.report(
        {"val/top 5": numpy.float32(0.5), "by": {"class": numpy.array([3])}},
        step=numpy.int64(7),
        loss=loss,
        half=torch.tensor(2, dtype=torch.bfloat16),
        best=True,
        tiny=1e-300,
        values=-math.inf,
        later=None,
    )
    print("\r 42%|##  | 420/1000 [00:12<00:17, 33.10it/s]", end="")
    trialkit.report(loss=torch.tensor(math.nan))
    first, after_a_bar = MetricReader().feed(capsys.readouterr().out.encode())
    assert first == {
        "val/top 5": 0.5,
        "by.class": 3,
        "step": 7,
        "loss": 0.25,
        "half": 2,
        "best": 1,
        "tiny": 1e-300,
        "values": -math.inf,
    }
    assert math.isnan(after_a_bar["loss"])
    with pytest.raises(TypeError, match=r"`loss` has shape \(2,\)"):
        trialkit.report(loss=torch.ones(2))
    with pytest.raises(TypeError, match="`phase` is a str"):
        trialkit.report(phase="0.5")


def test_it_imports_with_the_standard_library_alone_and_takes_no_signal_unasked(start):
    script = start("import trialkit; trialkit.report(a=1); input()", "-S")
    assert script.stdout.readline() == '{"a": 1}\n'
    script.terminate()
    assert script.wait() == -signal.SIGTERM


class Run:
    """Uses every kind of state, so that leaving one out changes the outcome."""

    def __init__(self, seed):
        for set_seed in (random.seed, numpy.random.seed, torch.manual_seed):
            set_seed(seed)
        nn = torch.nn
        self.model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.gain = nn.Parameter(torch.rand(()))
        self.optimizer = torch.optim.Adam([*self.model.parameters(), self.gain])
        self.drops = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [4])
        self.wave = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: numpy.cos(n / 9))
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        self.from_torch = torch.Generator().manual_seed(seed)
        self.from_numpy = numpy.random.default_rng(seed)
        self.from_old_numpy = numpy.random.RandomState(seed)
        self.from_python = random.Random(seed)
        self.state = trialkit.State(**vars(self))

    def train(self, steps):
        for _ in range(steps):
            sources = (random, numpy.random, self.from_numpy, self.from_old_numpy, self.from_python)
            target = sum(source.random() for source in sources)
            outputs = self.model(torch.rand(8, 3, generator=self.from_torch)) * self.gain
            self.optimizer.zero_grad()
            self.scaler.scale((outputs - target).square().mean()).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.wave.step()
            self.drops.step()
        tensors = [*self.model.state_dict().values(), self.gain]
        return [tensor.tolist() for tensor in tensors], self.scaler.get_scale()


def test_a_loaded_run_goes_on_exactly_as_the_saved_one():
    run = Run(seed=1)
    assert run.state.load() == {}
    run.train(3)
    values = {
        "best": numpy.float32(0.1),
        "log": [(1, None), {"a": "é", 2: numpy.bool_(True), "b": numpy.str_("b")}],
        "grid": numpy.arange(6, dtype=numpy.uint16).reshape(2, 3).T,
        "none_yet": numpy.zeros((0, 2)),
        "order": torch.arange(3),
    }
    path = run.state.save(3, **values)
    expected = run.train(3)

    other = Run(seed=2)
    assert repr(other.state.load(path)) == repr({"step": 3, **values})
    assert other.train(3) == expected
    other.model.load_state_dict(torch.load(path, weights_only=True)["model"])


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ({"paths": [1, Path("a")]}, r"`extra\['paths'\]\[1\]` is a PosixPath"),
        (argparse.Namespace(lr=1), "`extra` is a Namespace"),
        ([lambda: 0], r"`extra\[0\]` is a function"),
        (collections.defaultdict(list, a=[1]), "`extra` is a defaultdict"),
        (numpy.array([None]), "`extra` is a ndarray"),
    ],
)
def test_what_could_not_be_loaded_back_is_refused_and_harms_no_checkpoint(value, complaint):
    state = trialkit.State(keep=1, model=torch.nn.Linear(1, 1))
    state.save(1, extra="good")
    for step in (1, 2):
        with pytest.raises(trialkit.CheckpointError, match=complaint):
            state.save(step, extra=value)
    assert names() == ["step-1.pt"]
    assert state.load("checkpoints")["extra"] == "good"


def test_a_save_that_fails_or_is_killed_leaves_the_last_checkpoint(start):
    script = start("""
        import resource, signal, torch, trialkit
        state = trialkit.State(keep=1)
        state.save(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        try:
            state.save(2, big=torch.ones(100_000))
        except trialkit.CheckpointError as error:
            print(error)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        state.save(1, big=torch.ones(100_000))
    """)
    assert script.stdout.read().endswith("step-2.pt was not saved: File too large\n")
    assert script.wait() == -signal.SIGXFSZ
    draft, saved = names()
    assert (draft[:11], draft[-4:], saved) == (".step-1.pt.", ".tmp", "step-1.pt")
    state = trialkit.State()
    assert state.load("checkpoints") == {"step": 1}
    state.save(2)
    assert names() == ["step-1.pt", "step-2.pt"]


def test_it_keeps_the_newest_by_number_and_resumes_only_from_what_it_is_given(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("CLUSTERTOOL_TRIAL_DIR", str(tmp_path / "trial"))
    monkeypatch.setenv("CLUSTERTOOL_CHECKPOINT_DIR", str(tmp_path / "trial/saved"))
    state = trialkit.State()
    assert state.load(state.folder) == {}
    for step in (8, 9, 10):
        state.save(step)
    torch.save({}, "trial/saved/best.pt")
    outside = trialkit.State("outside").save(3).rename("outside/start.pt").absolute()
    assert state.load() == {}
    assert state.load("trial/saved") == {"step": 10}
    for offered, step in [("trial/saved/step-9.pt", 9), ("trial/saved/best.pt", 10), (outside, 3)]:
        monkeypatch.setenv("CLUSTERTOOL_CHECKPOINT", str(tmp_path / offered))
        assert state.load() == {"step": step}

    trialkit.State(keep=1).save(1)
    assert "step-10.pt is from another run" in capsys.readouterr().err
    assert names("trial/saved") == ["best.pt", "step-1.pt", "step-10.pt", "step-9.pt"]


def enter_trial(monkeypatch, folder, attempt):
    values = {"TRIAL_DIR": folder, "SWEEP_DIR": folder.parent, "TRIAL": "7f3a", "ATTEMPT": attempt}
    for name, value in values.items():
        monkeypatch.setenv(f"CLUSTERTOOL_{name}", str(value))


def test_each_fold_resumes_from_its_own_folder_only(tmp_path, monkeypatch):
    enter_trial(monkeypatch, tmp_path, 1)
    trialkit.State("fold0").save(9, fold=0)
    offered = trialkit.State("fold1").save(3, fold=1)
    enter_trial(monkeypatch, tmp_path, 2)
    monkeypatch.setenv("CLUSTERTOOL_CHECKPOINT", str(offered))
    loaded = [trialkit.State(f"fold{n}").load() for n in range(3)]
    assert loaded == [{"step": 9, "fold": 0}, {"step": 3, "fold": 1}, {}]


def test_a_trial_with_none_of_its_own_uses_resume_from_but_no_stray_file(tmp_path, monkeypatch):
    trialkit.State("work").save(3).rename("work/start.pt")
    torch.save(argparse.Namespace(), "work/tokens.pt")

    def load(attempt, offered):
        enter_trial(monkeypatch, tmp_path, attempt)
        monkeypatch.setenv("CLUSTERTOOL_CHECKPOINT", str(tmp_path / "work" / offered))
        return trialkit.State().load()

    assert load(1, "start.pt") == load(2, "start.pt") == {"step": 3}
    assert load(2, "tokens.pt") == {}
    with pytest.raises(trialkit.CheckpointError, match=r"tokens\.pt"):
        load(1, "tokens.pt")


def test_a_wrong_checkpoint_or_object_is_named():
    path = trialkit.State(model=torch.nn.Linear(1, 1)).save(1)
    Path("torn.pt").write_bytes(path.read_bytes()[:-30])
    torch.save({"model": {}}, "foreign.pt")
    torch.save({"trialkit": {"format": 2}}, "future.pt")
    torch.save({"trialkit": argparse.Namespace()}, "code.pt")
    state = trialkit.State(model=torch.nn.Linear(2, 2))
    for source, complaint in [
        (path, "`model` does not fit .*step-1.pt"),
        ("torn.pt", "torn.pt cannot be loaded"),
        ("absent.pt", "absent.pt cannot be loaded"),
        ("code.pt", "code.pt cannot be loaded"),
        ("foreign.pt", "not saved by trialkit"),
        ("future.pt", "newer trialkit"),
    ]:
        with pytest.raises(trialkit.CheckpointError, match=complaint):
            state.load(source)
    with pytest.raises(trialkit.CheckpointError, match="no state for `net`, only for: model"):
        trialkit.State(net=torch.nn.Linear(1, 1)).load(path)
    with pytest.raises(TypeError, match=r"save\(step, epoch=...\)"):
        trialkit.State(epoch=0)
    with pytest.raises(ValueError, match="`model` is taken"):
        state.save(2, model=1)


ASKS = """
    import signal, time, trialkit
    signal.signal(signal.SIGUSR1, lambda *_: print("own handler"))
    print(trialkit.should_stop())
    while not trialkit.should_stop():
        time.sleep(0.01)
    try:
        print("saving")
        input()
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.mark.parametrize(
    ("configured", "sent", "said"),
    [
        ("", "TERM", "saving\n"),
        ("", "INT", "saving\ninterrupted\n"),
        ("INT", "INT", "saving\n"),
        ("USR1", "USR1", "own handler\nsaving\nown handler\n"),
        ("USR1", "TERM", "saving\n"),
    ],
)
def test_a_stop_signal_only_asks_even_twice_but_a_second_ctrl_c_insists(
    start, configured, sent, said
):
    script = start(ASKS, CLUSTERTOOL_STOP_SIGNAL=configured)
    assert script.stdout.readline() == "False\n"
    script.send_signal(signal.Signals["SIG" + sent])
    lines = list(iter(script.stdout.readline, "saving\n"))
    script.send_signal(signal.Signals["SIG" + sent])
    assert "".join([*lines, "saving\n", script.communicate("\n")[0]]) == said
    assert script.returncode == 0


def test_a_forked_worker_can_still_be_terminated(start):
    script = start("""
        import multiprocessing, time, trialkit
        trialkit.should_stop()
        forking = multiprocessing.get_context("fork")
        ready = forking.Event()
        worker = forking.Process(target=lambda: (ready.set(), time.sleep(60)))
        worker.start()
        ready.wait()
        worker.terminate()
        worker.join()
        print(worker.exitcode, trialkit.should_stop())
    """)
    assert script.stdout.read() == "-15 False\n"


LOADS = """
    import multiprocessing, os, pathlib, time, torch, trialkit

    def collate(batch):
        if batch == [3] and os.environ["BUSY_WITH"] == "fetching":
            pathlib.Path("busy").touch()
            time.sleep(999)
        return batch[0]

    if __name__ == "__main__":
        loader = torch.utils.data.DataLoader(
            range(9), num_workers=1, collate_fn=collate, multiprocessing_context=os.environ["START"]
        )
        for step in trialkit.until_stopped(loader):
            if step == 2 and os.environ["BUSY_WITH"] == "computing":
                pathlib.Path("busy").touch()
                while multiprocessing.active_children():
                    time.sleep(0.2)
            print(step)
        trialkit.State().save(step)
"""


@pytest.mark.parametrize(
    ("busy_with", "method"), [("computing", "fork"), ("fetching", "fork"), ("fetching", "spawn")]
)
def test_it_saves_although_the_signal_kills_the_loaders_workers(start, busy_with, method):
    script = start(LOADS, BUSY_WITH=busy_with, START=method)
    for step in range(3 if busy_with == "fetching" else 2):
        assert script.stdout.readline() == f"{step}\n"
    wait_until(Path("busy").exists)
    os.killpg(script.pid, signal.SIGTERM)
    assert script.wait() == 0
    assert names() == ["step-2.pt"]


def test_a_loaders_own_failure_is_not_hidden(start):
    script = start("import trialkit; list(trialkit.until_stopped(1 / n for n in (1, 0)))")
    assert script.wait() == 1
