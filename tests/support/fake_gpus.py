"""GPUs that are not there. They imitate nvidia-smi's output and the amdgpu driver's files."""

import os

MIB = 1 << 20
_SMI = """#!/bin/sh
case $1 in
--query-gpu=*) cat '{0}/gpus';; --query-compute-apps=*) cat '{0}/apps';;
-L) cat '{0}/list';; -q) cat '{0}/report';; *) exit 2;;
esac
"""


def uuid(number):
    return f"GPU-ab{number}00000-1111-2222-3333-444444444444"


def mig_uuid(index):
    return f"MIG-cd{index}00000-1111-2222-3333-444444444444"


class Nvidia:
    """An `nvidia-smi` in `folder`, which the node knows as `seen_as`."""

    def __init__(self, folder, seen_as=None):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        (folder / "nvidia-smi").write_text(_SMI.format(seen_as or folder))
        (folder / "nvidia-smi").chmod(0o755)

    def show(self, *gpus):
        """Each is a dict of what differs from an idle GPU.

        `apps` and `graphics` map pids to MiB, and `mig` lists the MiB in use on each instance.
        """
        files = dict.fromkeys(("gpus", "apps", "list", "report"), "")
        for number, gpu in enumerate(gpus):
            name, own = gpu.get("name", "NVIDIA A100"), uuid(number)
            figures = f"{gpu.get('used', 4)}, {gpu.get('total', 40960)}, {gpu.get('use', 0)}"
            files["gpus"] += f"{number}, {own}, {name}, {figures}\n"
            for pid, mib in gpu.get("apps", {}).items():
                files["apps"] += f"{own}, {pid}, {gpu.get('program', '[Not Found]')}, {mib}\n"
            files["list"] += f"GPU {number}: {name} (UUID: {own})\n"
            instances = ""
            for index, mib in enumerate(gpu.get("mig", ())):
                files["list"] += f"  MIG 2g.10gb     Device  {index}: (UUID: {mig_uuid(index)})\n"
                instances += (
                    f"<mig_device><index>{index}</index><fb_memory_usage><total>9856 MiB</total>"
                    f"<used>{mib} MiB</used></fb_memory_usage></mig_device>"
                )
            drawing = "".join(
                f"<process_info><pid>{pid}</pid><type>G</type>"
                f"<used_memory>{mib} MiB</used_memory></process_info>"
                for pid, mib in gpu.get("graphics", {}).items()
            )
            files["report"] += (
                f"<gpu><display_active>{gpu.get('display', 'Disabled')}</display_active>"
                f"<mig_devices>{instances or 'None'}</mig_devices><uuid>{own}</uuid>"
                f"<processes>{drawing}</processes></gpu>"
            )
        files["report"] = (
            '<?xml version="1.0" ?>\n<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">\n'
            f"<nvidia_smi_log>{files['report']}</nvidia_smi_log>\n"
        )
        for name, text in files.items():
            (self.folder / "draft").write_text(text)
            os.replace(self.folder / "draft", self.folder / name)


def write_amd(root, *gpus):
    """`root` gets the parts of /sys and /dev that ROCm reads. Node 0 is the CPU."""

    def write(path, text):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f"{text}\n")
        (root / path).chmod(0o666)

    kfd = "sys/class/kfd/kfd"
    write("dev/kfd", "")
    write(f"{kfd}/topology/nodes/0/properties", "cpu_cores_count 64\nsimd_count 0")
    write(f"{kfd}/topology/nodes/0/gpu_id", 0)
    for number, gpu in enumerate(gpus):
        node, minor, gpu_id = f"{kfd}/topology/nodes/{number + 1}", 128 + number, 5000 + number
        write(f"{node}/gpu_id", gpu_id)
        write(
            f"{node}/properties",
            f"cpu_cores_count 0\nsimd_count 416\ngfx_target_version {gpu.get('gfx', 90010)}\n"
            f"drm_render_minor {minor}\nunique_id {0xAB00000000000000 + number}",
        )
        if not gpu.get("withheld"):
            write(f"dev/dri/renderD{minor}", "")
        device = f"sys/class/drm/renderD{minor}/device"
        write(f"{device}/mem_info_vram_total", gpu.get("total", 65520) * MIB)
        write(f"{device}/mem_info_vram_used", gpu.get("used", 11) * MIB)
        write(f"{device}/gpu_busy_percent", gpu.get("use", 0))
        if "display" in gpu:
            write(f"{device}/drm/card{number}/card{number}-DP-1/enabled", gpu["display"])
        for pid, mib in gpu.get("apps", {}).items():
            write(f"{kfd}/proc/{pid}/vram_{gpu_id}", mib * MIB)


def give_amd(host, *gpus):
    """Within the lab host's own mounts."""
    write_amd(host.folder / "amd", *gpus)
    host.run(
        "set -e; amd=/run/lab/folder/amd; mount --bind $amd/sys/class /sys/class; "
        "mkdir -p $amd/dev/{pts,shm}; ln -s pts/ptmx $amd/dev/ptmx; "
        "ln -s /proc/self/fd $amd/dev/fd; touch $amd/dev/{null,zero,urandom,tty}; "
        "for n in pts shm null zero urandom tty; do mount --bind /dev/$n $amd/dev/$n; done; "
        "mount --rbind $amd/dev /dev",
        "root",
    )
