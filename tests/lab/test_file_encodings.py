"""Files as people and their programs save them."""

import subprocess

from tests.support.host_gpus import give_gpus


def test_ipv6_hosts_from_a_host_file_run_a_sweep_with_a_trial_a_gpu(lab, project):
    hosts = lab.start(1) + lab.start(2, sshd=["Port=22", "Port=2222"])
    outside = ["ip", "address", "replace", "fd77::ffff/64", "dev", "br0", "nodad"]
    subprocess.run(outside, check=True)
    subprocess.run([*outside[:3], "fe80::ffff/64", *outside[4:]], check=True)
    for host, address in zip(hosts, ("fd77::1", "fd77::2", "fe80::3"), strict=True):
        host.run(f"/sbin/ip address add {address}/64 dev eth0 nodad", "root")
    give_gpus(hosts[1])
    names = ["fd77::1", "other@[fd77::2]:2222", "fe80::3%br0"]
    project.write("machines", f"{names[0]} slots=3\n{names[1]} slots=64\n{names[2]}\n")
    keys = {"name": "test", "provider": "ssh", "hosts_file": "machines"}
    cluster = project.load(
        project.write("cluster.yaml", keys | {"ssh": {"config": str(lab.config)}})
    )
    project.fab("launch")
    listed = project.json("list-running-instances")
    assert [(node["name"], node["slots"]) for node in listed] == list(
        zip(names, [3, 4, 1], strict=True)
    )
    ran = cluster.run("echo $USER $SSH_CONNECTION", hosts=",".join(names))
    assert [[result.stdout.split()[n].partition("%")[0] for n in (0, 3, 4)] for result in ran] == [
        ["ubuntu", "fd77::1", "22"],
        ["other", "fd77::2", "2222"],
        ["ubuntu", "fe80::3", "22"],
    ]
    sweep = {"name": "s", "command": "echo loss=1 > out; cat out", "parameters": {"n": 1}}
    assert cluster.submit(sweep, hosts="fd77::2").wait()[0].node == names[1]
    project.write("machines", f"{names[0]} slots=2\n{names[1]} slots=1\n{names[2]}\n")
    assert project.load().submit(sweep, hosts="fd77::2").name == "s"  # hosts are no code
    project.fab("get-hosts", "--output", "listed")
    project.fab("shutdown")
    assert "[fd77::2]:2222 " in lab.known_hosts.read_text()
