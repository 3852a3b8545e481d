"""Gets committed events to the bus and to subscribers."""
