"""A live model: its tables behind one interface, its dense state and its optimizers."""
