"""Connections, host keys, fan-out and file transfer. It knows nothing of sweeps."""
