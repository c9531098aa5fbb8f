"""The rule of each family of ops: from what is known of its operands to what is known of its results."""
