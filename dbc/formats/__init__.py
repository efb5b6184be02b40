"""DBC and ARXML files, in and out."""
