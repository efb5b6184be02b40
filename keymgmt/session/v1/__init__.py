"""Key protocol 1, which a vehicle of format 1 speaks: the service makes all keys anew, and keeps time."""
