"""What `check-aws` tests on a real account."""
