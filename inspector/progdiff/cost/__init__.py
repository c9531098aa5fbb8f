"""What a step costs, estimated from the shapes and lifetimes in a dump."""
