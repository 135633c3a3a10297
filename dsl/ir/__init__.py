"""One structured IR: statements with nested bodies, over pure expression trees."""
