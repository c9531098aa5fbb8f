"""Prints every op that this Paddle has, with the names of its inputs, outputs and attributes."""

import json
import re
from pathlib import Path

import numpy.random  # noqa: F401  Paddle 2.6.2 can crash if this is first imported after it
import paddle

ops = {
    proto.type: [part.name for part in (*proto.inputs, *proto.outputs, *proto.attrs)]
    for proto in paddle.base.framework.get_all_op_protos()
}
# PIR's ops are listed only in the header that declares them.
for header in Path(paddle.__file__).parent.glob("include/paddle/fluid/pir/dialect/operator/ir/pd_op.h"):
    for name, body in re.findall(r'return "(pd_op\.\w+)"; }(.*?)\n};', header.read_text(), re.DOTALL):
        parameters = ",".join(re.findall(r"static void Build\((.*)", body))
        ops[name] = re.findall(r"(\w+?)_?(?:=[^,]*)?[,)]", parameters)
print(json.dumps(ops))
