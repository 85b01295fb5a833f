"""The HTTP and WebSocket server behind `sonant serve`."""
