"""From a GPU's name to instance types, over moto's copy of EC2's descriptions."""

import pytest
from moto.ec2.models.instance_types import INSTANCE_TYPES

from clustertool import InputError
from clustertool.config.cluster_file import read_cluster
from clustertool.config.gpus import GpuRequest
from clustertool.providers.aws.fleet.instance_types import read_gpu_type
from clustertool.providers.cloud import gpus
from clustertool.providers.cloud.spec import InstanceType

CATALOGUE = [kind for one in INSTANCE_TYPES.values() if (kind := read_gpu_type(one))]


def read(project, workers):
    file = project.write("cluster.yaml", f"name: a\nprovider: aws\nworkers: {workers}\n")
    return read_cluster(project.folder / file).workers.machines.gpus


@pytest.mark.parametrize(
    ("written", "types"),
    [
        ("l4", "g6.xlarge g6.2xlarge"),  # neither a slice of one (g6f), nor an L40S
        ("L40S", "g6e.xlarge g6e.2xlarge"),
        ("NVIDIA A10G", "g5.xlarge g5.2xlarge"),
        ("L4-24GB", "g6.xlarge g6.2xlarge"),
        ("T4", "g4dn.xlarge g4dn.2xlarge"),
        ("Tesla T4", "g4dn.xlarge g4dn.2xlarge"),  # as nvidia-smi calls it
        ("RTX PRO 6000", "g7e.2xlarge g7e.4xlarge"),  # EC2 has `Server` in its name
        ("T4g", "g5g.2xlarge g5g.4xlarge"),  # the xlarge has 8 GiB
        ("L4:4", "g6.12xlarge g6.24xlarge"),
        ("A100:8", "p4d.24xlarge p4de.24xlarge"),
        ("a100-40gb:8", "p4d.24xlarge"),
        ("A100_80GB:8", "p4de.24xlarge"),
        ("H100", "p5.4xlarge"),
        ("RTX PRO 4500", "g7.2xlarge g7.4xlarge"),
        ("A100", ""),  # eight would cost eight times what was meant
    ],
)
def test_a_name_gives_the_smallest_sizes_with_just_those_gpus(project, written, types):
    (request,) = read(project, f"{{gpu: ['{written}']}}")
    assert gpus.sizes_for(request, CATALOGUE) == types.split()


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        (GpuRequest("A100"), "how many it is to have: `A100:8`."),
        (GpuRequest("L4", 2), "`L4` or `L4:4` or `L4:8`"),
        (GpuRequest("A10"), "Did you mean `A10G`?"),
        (GpuRequest("TPU"), "There are: A100-40GB:8, A100-80GB:8, A10G, "),
    ],
)
def test_what_no_instance_has_is_refused_with_what_there_is(wanted, words):
    assert not gpus.sizes_for(wanted, CATALOGUE)
    assert words in gpus.why_unknown(wanted, CATALOGUE)


def test_all_that_the_listing_names_can_be_asked_for(project):
    requests = read(project, str({"gpu": gpus.listing(CATALOGUE).split(", ")}))
    assert len(requests) > 10
    assert all(gpus.sizes_for(request, CATALOGUE) for request in requests)


@pytest.mark.parametrize(
    ("small_usd", "large_usd", "has_quota", "count"),
    [
        (1, 1.5, True, 2),
        (1, 1.6, True, 1),
        (1, 1.2, False, 1),
        (1, None, True, 1),
        (None, 1, True, 1),
    ],
)
def test_a_larger_size_must_be_known_to_cost_little_more(small_usd, large_usd, has_quota, count):
    sizes = [
        InstanceType("small", "x86_64", 4, 1, (), small_usd),
        InstanceType("large", "x86_64", 8, 1, (), large_usd),
    ]
    assert gpus.worth_renting(sizes, lambda _: has_quota) == sizes[:count]


@pytest.mark.parametrize(
    ("workers", "words"),
    [
        ("{gpu: 4}", "a GPU's name such as L4"),
        ("{gpu: 'L4:0'}", "a GPU's name such as L4"),
        ("{gpu: [{L4: 2}]}", "a GPU's name such as L4"),
        ("{gpu: L4, instance_types: g6.xlarge}", "Keep one of them"),
    ],
)
def test_a_bad_request_is_refused_in_the_file(project, workers, words):
    with pytest.raises(InputError, match=words):
        read(project, workers)
