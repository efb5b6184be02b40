"""Key protocol 1 on the buses."""
