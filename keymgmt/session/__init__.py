"""The key protocol, in whole messages and time frames. Time, randomness and keys are passed in."""
