"""All that the analysis takes for granted. Each assumption has a name, and is reported with the coverage."""

from enum import Enum


class Assumption(Enum):
    RING_MEMBERS = "No dump lists a ring's members, so they are the ranks that use it"
    OWN_BATCHES = "Ranks that exchange no activations take different batches, and those that split layers share one"
    SPLIT_WEIGHTS = (
        "The weights next to a split layer's collectives are split, along the dimension that their use needs"
    )
    SHARD_ORDER = "Where a rank cuts or joins its part of a split dimension, the whole weight is arranged to match"
    SHARED_TABLES = "A mask or a table that has a split dimension is the same for each part of it"
    SHARED_SEEDS = "Ranks that share a batch draw the same random numbers"
    LOSS_WEIGHT = "Each constant factor on the loss is the model's own, or averages it, whichever makes the mean"
    PASSES = "An accumulator holds as many passes as the program divides it by"
    MIRRORED_SCALES = "A factor of the backward pass that the forward pass has too is that one's gradient"
    SLICES = "The slices that sharding updates make up their parameter"

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")
