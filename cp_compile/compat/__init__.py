"""Every private name of torch that we use, and every difference between its versions."""
