"""The gateway, the proxy and the key server as processes."""
