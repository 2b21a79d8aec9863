"""The link's sockets, and the local ones on which a scheduler answers questions."""
