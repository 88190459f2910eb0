"""One Open PopART plugin of each kind."""
