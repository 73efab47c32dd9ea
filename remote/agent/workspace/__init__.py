"""Build a trial's working directory, with its data and its links."""
