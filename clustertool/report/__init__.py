"""Tables, the live view, plots and exports."""
