"""The dashboard. It draws snapshots."""
