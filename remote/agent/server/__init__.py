"""The resident agent, and the other ways in which `fab` talks through a node."""
