"""Faults that the first release had, each seen from outside."""
