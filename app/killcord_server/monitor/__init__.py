"""What the server tells operators. Every load figure is read off live state when asked for."""
