"""KV tiers: folders in host memory or on disk, where workers save their cached pages and restore them."""
