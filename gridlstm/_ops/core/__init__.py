"""This machinery registers, dispatches and checks every op, and knows none of them."""
