"""This node's GPUs, and who uses them."""
