"""The target's own draft head, run by SGLang's draft worker on every rank."""
