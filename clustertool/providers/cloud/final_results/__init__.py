"""The ranking that a master leaves in the secret store as it shuts the cluster down."""
