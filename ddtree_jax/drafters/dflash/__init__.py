"""DFlash and DFlash2."""
