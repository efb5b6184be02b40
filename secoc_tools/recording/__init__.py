"""Secure, verify and explain logs, by driving the real state machines in log time."""
