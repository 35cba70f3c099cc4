"""The decode thread: the only place where threads meet trio."""
