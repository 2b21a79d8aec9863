"""One module for each panel. Its `draw` turns a view and a size into a body."""
