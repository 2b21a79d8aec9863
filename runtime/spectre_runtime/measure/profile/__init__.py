"""`spectre profile`: the cost of rounds by context, batch size and γ."""
