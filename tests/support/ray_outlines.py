"""Outlines of other releases of Ray."""

NODE = """
import types
class Store:
    def __init__(self, address=None): pass
    def internal_kv_put(self, *_): pass
    def internal_kv_get(self, *_): return open("greeting").read()
    def get_all_node_info(self):
        return {0: types.SimpleNamespace(node_name="rank-0", state=0, ALIVE=0)}
class Node:
    def __init__(self, parameters, head, shutdown_at_exit, spawn_reaper): pass
    def start_api_server(self): pass
    def dead_processes(self): return []
    def get_gcs_client(self): return Store()
    def check_version_info(self): raise RuntimeError("Version mismatch: of Python")
"""
OUTLINE = {
    "__init__.py": "__version__ = '2.9.0'",
    "_raylet.py": "from ray._private.node import Store as GcsClient",
    "_private/node.py": NODE,
    "_private/parameter.py": "RayParams = dict",
    "_private/ray_constants.py": "ENABLE_RAY_CLUSTER = False",
}
