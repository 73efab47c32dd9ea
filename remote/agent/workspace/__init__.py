"""Prepare what a trial runs in: the node's set-up, its working directory, data and links."""
