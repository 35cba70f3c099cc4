"""Between people's text and the model's tokens. Synchronous: no trio, threads or clock."""
