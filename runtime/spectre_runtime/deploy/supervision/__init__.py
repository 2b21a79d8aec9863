"""Running workers: starting, watching, restarting and stopping them."""
