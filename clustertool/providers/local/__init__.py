"""The `local` provider."""
