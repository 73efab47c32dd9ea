"""An attempt on several nodes, or under a launcher."""
