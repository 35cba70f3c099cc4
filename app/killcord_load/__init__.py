"""Tools that put load on a server from outside, over HTTP."""

# Not the variable of `killcord serve`, whose key would otherwise go to every server that is tested.
KEY_VARIABLE = "KILLCORD_TARGET_KEY"
