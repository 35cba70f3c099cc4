"""A frugal client. It can stop at any point of a request, and notes when each part of a reply came."""
