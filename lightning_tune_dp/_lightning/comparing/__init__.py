"""`compare_devices`."""
