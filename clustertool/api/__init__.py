"""The library: `Cluster`, `Sweep`, and a file for each operation. It prints nothing."""
