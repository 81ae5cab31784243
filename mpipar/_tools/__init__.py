"""Only keeps the name under which release 0.1.0 had its pytest plugin."""
