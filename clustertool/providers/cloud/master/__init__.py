"""What a cloud's master runs around the supervisor."""
