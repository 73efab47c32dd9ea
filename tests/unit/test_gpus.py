"""Which GPUs are free, and which a trial is given. None of them is real."""

import msgspec
import pytest

from agent.gpus import amd
from agent.node import inspection
from agent.processes.table import Process
from agent.scope import Scope
from clustertool.config.cluster_file import ClusterConfig
from clustertool.model.node import Inspection, Node
from clustertool.model.slots import Slot, slots_of, statuses
from clustertool.model.ssh_target import Target
from clustertool.providers import provider_for
from clustertool.ssh.logins import Keyring
from tests.support.fake_gpus import mig_uuid, uuid, write_amd
from tests.support.gpus import FULL, HOST_PID
from tests.support.scheduler_rig import OK, Rig

NODE = Node(name="n", role="worker", rank=1, address="n", target=Target("n"))


def trial(pid, gpus="0", parent=1, argv=("python", "train.py"), key="s.t.1"):
    marks = {"CLUSTERTOOL_OWNER": "c/n", "CLUSTERTOOL_ATTEMPT_KEY": key}
    return Process(pid, parent, 1000, "b", "", argv, marks | {"CUDA_VISIBLE_DEVICES": gpus})


@pytest.fixture
def look(tmp_path, monkeypatch):
    """The agent's inspection of a node with these processes, and others by its end."""
    monkeypatch.setattr(inspection, "SAMPLE_S", 0)
    monkeypatch.setattr(inspection, "live_attempts", lambda _: {"s.t.1", "s.u.1"})
    monkeypatch.setattr(amd, "ROOT", tmp_path)
    for name in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)

    def look(*processes, after=None, ignore=()):
        tables = [
            {p.pid: p for p in ps} for ps in (processes, processes if after is None else after)
        ]
        monkeypatch.setattr(inspection, "read_table", iter(tables).__next__)
        rules = {"ignore": list(ignore), "busy": [], "cpu_percent": 50}
        return msgspec.convert(
            inspection.inspect(Scope("c", "n"), {"rules": rules, "callers": []}), Inspection
        )

    return look


def blocked(seen, node=NODE):
    return [slot.gpu for slot in slots_of(node, seen) if slot.blocker]


@pytest.mark.parametrize(
    ("gpu", "is_blocked"),
    [
        (FULL, True),
        ({"used": 20000}, True),
        ({"used": 20000, "use": "[N/A]", "total": "[N/A]"}, True),
        ({"used": 847, "total": 143771, "use": 95}, True),
        ({"used": "[N/A]", "total": "[N/A]", "use": 96}, True),
        ({"used": "[Insufficient Permissions]", "use": "[N/A]"}, False),
        ({"used": 620}, False),  # the driver's own
        ({"used": 0, "use": 100}, False),  # nvidia-smi has just woken it
        ({"used": 2064, "total": 24512, "name": "NVIDIA A10-24Q"}, False),
        ({"used": 2844, "total": 8192, "use": 60, "display": "Enabled"}, False),
        ({"used": 7000, "graphics": {900: 2000, 901: 4500}}, False),
        (FULL | {"display": "Enabled", "graphics": {900: 300}}, True),
        (
            {
                "used": 300,
                "apps": {900: 250},
                "program": "/usr/libexec/gnome-remote-desktop-daemon",
            },
            False,
        ),
        ({"used": 900, "apps": {HOST_PID: "[N/A]"}}, True),
    ],
)
def test_memory_that_nothing_explains_blocks_a_gpu(nvidia, look, gpu, is_blocked):
    nvidia.show({}, gpu)
    seen = look()
    assert blocked(seen) == [1] * is_blocked
    assert statuses([(NODE, seen)])[0].state == ("busy" if is_blocked else "idle")


@pytest.mark.parametrize(
    ("name", "used", "is_blocked"),
    [("GH200 480GB", 20500, False), ("GH200 480GB", 60000, True), ("H200", 20500, True)],
)
def test_files_that_linux_caches_in_a_gpu_do_not_block_it(
    nvidia, look, tmp_path, monkeypatch, name, used, is_blocked
):
    for node, (cpus, mib) in enumerate([("0-71", 400000), ("", 20000), ("", 0)]):
        (folder := tmp_path / f"numa/node{node}").mkdir(parents=True)
        (folder / "cpulist").write_text(f"{cpus}\n")
        (folder / "meminfo").write_text(f"Node {node} FilePages:  {mib * 1024} kB\n")
    monkeypatch.setattr("agent.gpus.query.NUMA_NODES", tmp_path / "numa", raising=False)
    nvidia.show({"name": f"NVIDIA {name}", "used": used, "total": 97871})
    assert blocked(look()) == [0] * is_blocked


@pytest.mark.parametrize("apps", [{}, {HOST_PID: 38000}, {"[N/A]": "[N/A]"}, {7: 38900}])
def test_our_own_trial_is_no_stranger_even_as_it_ends(nvidia, look, apps):
    nvidia.show(FULL | {"apps": apps}, FULL)
    seen = look(trial(7))
    assert blocked(seen) == [1]
    assert [(o.kind, o.gpus) for o in seen.occupants] == [("trial", (0,))]
    assert blocked(look(trial(7), after=[])) == [1]


def test_trials_that_share_a_gpu_explain_as_many_processes_as_they_have(nvidia, look):
    ours = [trial(7), trial(8, parent=7), trial(9, key="s.u.1")]  # the second loads data
    nvidia.show(FULL | {"apps": {HOST_PID + n: 19000 for n in range(2)}})
    assert blocked(look(*ours)) == []
    nvidia.show(FULL | {"apps": {HOST_PID + n: 13000 for n in range(3)}})
    assert blocked(look(*ours)) == [0]


def test_a_listed_process_explains_only_its_own_memory(nvidia, look):
    nvidia.show(FULL | {"apps": {7: 5000}})
    assert blocked(look(trial(7))) == [0]
    nvidia.show(FULL | {"apps": {HOST_PID: 38900}, "program": "ollama"}, FULL)
    assert blocked(look(ignore=["ollama"])) == [1]
    assert blocked(look(ignore=["ollama", "no listed process"])) == []


def test_a_look_that_took_the_memory_for_a_trials_is_void_once_it_ends():
    rig = Rig(a=0)
    rig.slots["a"] = [Slot(0)]
    rig.connect("a")
    rig.submit(2)
    rig.slots["a"] = [Slot(0, presumes=tuple(rig.alive))]
    rig.wait(5)
    rig.slots["a"] = [Slot(0, "someone came meanwhile")]
    rig.end(OK)
    assert len(rig.started) == 1
    rig.slots["a"] = [Slot(0)]
    rig.wait(2)
    assert len(rig.started) == 2


def local_gpus(seen):
    nodes = provider_for(ClusterConfig("a", "local", "."), Keyring()).plan_nodes(None)
    return sorted(g.number for node in statuses([(n, seen) for n in nodes]) for g in node.gpus)


@pytest.mark.parametrize(
    ("visible", "numbers"),
    [
        (uuid(2), [2]),
        (f"GPU-ab1,{uuid(2)}", [1, 2]),
        ("GPU-ab", []),  # which fits them all
        ("GPU-ab0,GPU-ff,GPU-ab1", [0]),
        ("0,2,-1,1", [0, 2]),
        ("1,7,2", [1]),
        ("2, 1gpu", [1, 2]),
        ("1,1", []),
        ("", []),
        ("NoDevFiles", []),
        (mig_uuid(1), [5]),
        ("MIG-cd0,MIG-cd1", [4, 5]),
        ("MIG-ff", []),
    ],
)
def test_local_reads_the_visible_devices_as_cuda_does(
    nvidia, look, tmp_path, monkeypatch, visible, numbers
):
    nvidia.show({}, {}, {}, {"mig": [13, 13]})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setenv("CLUSTERTOOL_NODE_TOKEN", "t")
    assert local_gpus(look()) == numbers


def test_amd_gpus_are_numbered_as_rocm_does_and_integrated_ones_are_no_slots(look, tmp_path):
    stranger = Process(9, 1, 1001, "b", "", ("./solver",), {})
    write_amd(
        tmp_path,
        {"gfx": 100306, "total": 4096},
        {"withheld": True},  # from this container
        {"apps": {9: 0}},  # every process lists every GPU
        {"apps": {9: 800}, "used": 900},
        FULL,
        {"used": 3000, "display": "enabled"},
    )
    seen = look(stranger)
    assert [slot.gpu for slot in slots_of(NODE, seen)] == [1, 2, 3, 4]
    assert blocked(seen) == [2, 3]
    assert seen.gpus[0].name == "AMD gfx90a"
    (tmp_path / "dev/kfd").unlink()
    assert look().gpus == ()


@pytest.mark.parametrize(
    ("variables", "numbers"),
    [
        ({}, [1, 2, 3]),
        ({"ROCR": "3,1"}, [1, 3]),
        ({"ROCR": "3,1", "HIP": "0"}, [3]),
        ({"ROCR": "2", "CUDA": "2"}, []),
        ({"HIP": "0,2", "CUDA": "3"}, [2]),
        ({"HIP": "1", "CUDA": ""}, [1]),
        ({"ROCR": "GPU-ab00000000000002"}, [2]),
    ],
)
def test_local_composes_rocms_variables(look, tmp_path, monkeypatch, variables, numbers):
    write_amd(tmp_path, {"gfx": 110003}, {}, {}, {})
    for name, value in variables.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", value)
    assert local_gpus(look()) == numbers
