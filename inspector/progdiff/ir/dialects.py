"""How Paddle's three kinds of program differ. Outside `ir` and `readers`, code asks for a trait, not for a dialect."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    #: Its ops were recorded as they ran. It holds every micro-batch of one update, and ranks' ops may differ in number.
    is_recorded: bool = False
    #: Paddle cut it out of a program on whole tensors. Gradient merge splits its batch, and replicas share ring ids.
    is_partitioned: bool = False
    #: The startup program makes the rings and broadcasts the parameters. Elsewhere Python does, out of sight.
    is_set_up_by_startup: bool = False
    #: The executor orders its ops by their dependencies or, in a pipeline, by their roles.
    is_reordered: bool = False
    #: A variable has the same name on every rank, and after every rewrite.
    has_stable_names: bool = False
    #: Variables are declared apart from the ops that write them.
    declares_variables: bool = True
    #: Sizes, axes and factors are the results of constant ops.
    has_constant_operands: bool = False
    #: A branch or a loop lists what its block reads and writes. Elsewhere its outputs are values of their own.
    lists_block_operands: bool = False
    #: A reshape shares its operand's memory.
    has_views: bool = True
    #: An op's result may take the memory of an operand that nothing else needs.
    reuses_memory: bool = True
    #: It shows where one stream waits for another.
    shows_stream_syncs: bool = True


TRAITS = {
    "desc": Traits(
        is_set_up_by_startup=True, is_reordered=True, has_stable_names=True, lists_block_operands=True, has_views=False
    ),
    "pir": Traits(is_partitioned=True, declares_variables=False, has_constant_operands=True, shows_stream_syncs=False),
    "eager": Traits(is_recorded=True, reuses_memory=False),
}
