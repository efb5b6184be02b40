"""A device key for a blank ECU, by certificate."""
