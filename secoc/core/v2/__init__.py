"""Key protocol 2 on the buses."""
