"""Questions that one forward pass answers, as clients and routers both know them."""
