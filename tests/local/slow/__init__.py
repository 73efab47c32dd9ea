"""Those that take seconds each. They run under `make test-labs`, and so on one Python."""
