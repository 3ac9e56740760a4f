"""Request traces: reading Mooncake's, Azure's and the router's own, and recording them."""
