"""Where the supervisor runs: beside `fab` (`here`), or on a node that SSH reaches (`on_node`)."""
