"""Count the spend, and stop the cluster at its limits."""
