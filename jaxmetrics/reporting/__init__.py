"""`Reporter`, which carries results from the devices to the writers."""
