"""Where the supervisor runs: on this machine, or on a node."""
