"""From DBCs, and perhaps a log, to a vehicle.toml that runs and fits its budgets."""
