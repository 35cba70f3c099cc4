"""The flags of `killcord bench` and `killcord storm`. `killcord_load` does their work."""
