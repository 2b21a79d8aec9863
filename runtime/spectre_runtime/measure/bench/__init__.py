"""`spectre bench`: one workload under several settings, side by side."""
