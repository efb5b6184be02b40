"""The native data plane: a pump in C, and what Python tells it. Only `choice` works without the pump."""
