"""The words for each way in which an op can take a placement for another."""

from progdiff.analysis.domain import Misuse, Violation
from progdiff.checks.findings import ERROR
from progdiff.checks.rule import Fault, Occurrence
from progdiff.ir import operands

_FORWARD, _BACKWARD = "The ranks compute another function than the model.", "The gradients before this op are wrong."
_WORDS = {
    Misuse.PARTIAL_USED: (
        "Each rank holds only its part of this sum, and uses it as if it were the whole",
        "All-reduce the result of {op} over the ranks that split the layer.",
    ),
    Misuse.PARTIAL_GRADIENT_USED: (
        "Each rank holds only its part of this gradient, and passes it on as if it were the whole",
        "Sum the input gradient of a layer that is split by columns over its ranks, as c_identity's backward does.",
    ),
    Misuse.WRONG_GROUP: (
        "An all-reduce uses ring {ring}, which is not the group that holds the parts of this sum",
        "Use the ring of the ranks that split the layer.",
    ),
    Misuse.SHARDS_SUMMED: (
        "A reduction over ring {ring} adds up values of different samples or features, which are no parts of one sum",
        "Reduce over the ranks that split the layer, and no others.",
    ),
    Misuse.SPLIT_WEIGHTS_SUMMED: (
        "The gradients of split weights or experts are combined over ring {ring} as if they were replicas",
        "Leave them out of that reduction: each rank holds other weights under this name.",
    ),
    Misuse.SUMMED_AGAIN: (
        "A value that is already whole is summed over ring {ring} again",
        "Remove this reduction: it multiplies the value by the number of ranks.",
    ),
    Misuse.NOT_A_SUM: ("The parts of a sum are combined with {reduction}, not summed", "Use a sum."),
    Misuse.MEANS_SUMMED: ("The means of the ranks' slices are summed, not averaged", "Divide by the number of ranks."),
    Misuse.ADDED_ON_EACH_RANK: (
        "A bias or other whole value is added before the all-reduce, so it counts once for each rank",
        "Add it after the all-reduce.",
    ),
    Misuse.NOT_GATHERED: (
        "{op} needs a whole input, but each rank has only a slice of it",
        "Gather the input first, or use the op's split form.",
    ),
    Misuse.COPIES_GATHERED: (
        "A value that is already whole is gathered again",
        "Remove this gather, or split the layer before it.",
    ),
    Misuse.WRONG_SHARDS: (
        "{op} pairs a rank's own samples with those that an all-to-all brought",
        "Undo each all-to-all with another, in forward and in backward.",
    ),
    Misuse.ONE_PART_KEPT: (
        "Each rank holds only its part of this sum, and {op} keeps one part in place of adding them up",
        "Use a reduce-scatter, or reduce before this op.",
    ),
    Misuse.WRONG_ROOT: (
        "A gradient is broadcast from another rank than the one that it was reduced to",
        "Give the reduce and the broadcast the same root.",
    ),
    Misuse.OWN_ADDITION: (
        "Each rank changes a synchronised gradient by its own data or random numbers",
        "Do so before the gradient is reduced, or draw the numbers from a seed that all ranks share.",
    ),
    Misuse.OWN_FACTOR: (
        "A synchronised gradient is multiplied by a factor of each rank's own",
        "All-reduce the factor, or apply it before the gradient is reduced.",
    ),
}


def occurrence_of(violation: Violation, parameter: str) -> Occurrence:
    op = violation.group.flow.ops[violation.positions[0]]
    what, fix = _WORDS[violation.misuse]
    effect = _FORWARD if op.phase == "forward" else _BACKWARD
    variable = next(iter(operands.data_outputs(op) or op.output_names), None)
    if violation.is_of_parameter:
        effect, variable = "The parameter is trained in the wrong direction.", parameter
    details = {"op": op.type, "ring": operands.ring_of(op), "reduction": operands.reduction_of(op)}
    return Fault(ERROR, what, effect, fix).at(violation.group.at(*violation.positions), variable, **details)
