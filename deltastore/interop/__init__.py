"""Between a store and the formats of other tools."""
