"""Users' own activations and losses: traced once into an expression, which is data, and evaluated from that."""
