"""What the next step computes, decided as data. Synchronous: no trio, threads or clock."""
