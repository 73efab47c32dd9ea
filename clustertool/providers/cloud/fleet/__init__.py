"""Keep an instance for each wanted node."""
