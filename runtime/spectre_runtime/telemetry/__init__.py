"""What a deployment reports about itself."""
