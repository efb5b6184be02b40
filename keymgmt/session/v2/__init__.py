"""Key protocol 2, which a vehicle of format 2 speaks: keys are stored, and time comes from a peer."""
