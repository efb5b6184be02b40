"""The key protocol, in whole messages. Time, randomness and keys are passed in."""
