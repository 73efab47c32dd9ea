"""What every cloud shares. A cloud's own calls are in its own folder, such as `aws/`."""
