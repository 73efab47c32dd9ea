"""What is done to nodes: choosing, inspecting, shipping code, setting up, killing."""
