"""Running estimates of costs and acceptance, learnt from measurements."""
