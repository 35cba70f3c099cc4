"""Tools that put load on a server from outside, over HTTP."""
