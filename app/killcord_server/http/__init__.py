"""From the listening socket to the routes."""
