"""Which devices each model gets, and how much of their memory."""
