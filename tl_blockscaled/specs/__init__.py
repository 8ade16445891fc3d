"""A spec says what is asked of a kernel. It is a frozen value that holds no tensor, no GPU and no M."""
