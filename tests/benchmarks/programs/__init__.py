"""What runs in a contender's own process. Each program imports only the library that it uses."""
