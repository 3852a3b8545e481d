"""Sets up and tries the access that a sync needs."""
