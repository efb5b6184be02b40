"""The built-in HSM back ends."""
