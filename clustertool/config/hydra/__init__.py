"""Pass values to a Hydra program so that it reads them as they were meant."""
