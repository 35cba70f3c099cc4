"""Killcord's HTTP server and command line. Uses only the library's public names."""
