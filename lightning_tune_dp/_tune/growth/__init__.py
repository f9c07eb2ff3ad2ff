"""`max_devices`: which devices a trial borrows, and when."""
