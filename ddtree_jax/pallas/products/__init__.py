"""One Mosaic GPU kernel for products with packed weights and with experts, read where they lie."""
