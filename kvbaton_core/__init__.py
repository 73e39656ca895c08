"""What the router and the workers share. Nothing here is public."""
