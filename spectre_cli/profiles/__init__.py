"""Built-in profiles, as TOML files beside this one."""
