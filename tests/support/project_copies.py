"""A cluster file, as read from another folder."""

from clustertool.config.cluster_file import ClusterConfig


def config_in(folder, file="cluster.yaml"):
    return ClusterConfig("test", "local", str(folder), str(folder / file))
