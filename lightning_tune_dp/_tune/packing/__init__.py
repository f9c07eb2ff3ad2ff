"""`devices="auto"`: how many trials share a device, and which."""
