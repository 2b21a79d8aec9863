"""ZMQ sockets."""
