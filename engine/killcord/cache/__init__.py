"""Who holds which part of the model's memory. Synchronous: no trio, threads or clock."""
