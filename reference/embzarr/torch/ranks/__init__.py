"""The processes that take part in a call, and the messages between them."""
