"""What a router knows of the workers and of other routers, and its connections to the workers."""
