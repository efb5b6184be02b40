"""vehicle.toml: its schema, how it is loaded, and the rules that a vehicle must satisfy."""
