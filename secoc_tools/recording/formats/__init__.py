"""The formats of logs. python-can's text readers pass over lines in silence, so those are read here."""
