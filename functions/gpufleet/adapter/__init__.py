"""What a cloud implements, and what it is given to do so."""
