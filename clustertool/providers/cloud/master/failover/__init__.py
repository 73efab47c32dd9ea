"""Replace a master, with never two acting at once."""
