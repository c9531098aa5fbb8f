"""One representation for the programs of every Paddle era, and the dataflow facts derived from it."""
