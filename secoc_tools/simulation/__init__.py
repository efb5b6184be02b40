"""The vehicle in simulated time, under faults, with an observer that checks the invariants."""
