"""The trio side of requests in flight."""
