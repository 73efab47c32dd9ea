"""EC2's instances, prices and quotas."""
