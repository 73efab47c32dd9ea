"""List, classify and stop this node's processes."""
