"""The private APIs of torch and of other libraries, and every patch of them."""
