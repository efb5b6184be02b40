"""`test-ecu`: find out from outside whether a live ECU takes genuine frames, and only those."""
