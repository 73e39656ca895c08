"""The life of a request: admission, its attempts on workers, and the stream back to its client."""
