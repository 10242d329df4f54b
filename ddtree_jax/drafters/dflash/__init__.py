"""DFlash, and the kinds that add to it: DFlash2, DSpark and Domino."""
