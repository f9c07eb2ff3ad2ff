"""What a trial asks for and holds: reservation, capacity, leases, reporting."""
