"""The key with which a master on the user's own hosts logs in to the other nodes."""
