"""What a cluster keeps on disk: its state, and the SQLite store of its sweeps."""
