"""The link between a target and its drafters: the protocol, and the sockets that carry it."""
