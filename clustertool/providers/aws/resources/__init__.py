"""What a cluster needs in AWS besides its instances."""
