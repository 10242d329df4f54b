"""How each family of models writes a tool call: a grammar, and the parser that goes with it."""
