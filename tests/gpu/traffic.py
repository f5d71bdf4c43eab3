"""Estimating how many bytes a compiled GPU program moves through device memory."""

import math
import re

INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%[\w.\-]+) = (.*?) ([a-z\-]+)\((.*?)\)(?:,|$)")
ITEM_SIZES = {"bf16": 2, "f16": 2, "pred": 1, "s8": 0, "u64": 8}  # s8 is a library's workspace
DEFAULT_ITEM_SIZE = 4


def count_traffic_bytes(compiled):
    """Sum the operand and result sizes of each GPU kernel. The program must have no loop."""
    text = compiled.as_text()
    assert " while(" not in text
    byte_counts = {}
    total_bytes = 0
    entry_lines = text[text.index("ENTRY") :].splitlines()
    for match in filter(None, map(INSTRUCTION.match, entry_lines)):
        name, result_type, opcode, operands = match.groups()
        byte_counts[name] = count_bytes(result_type)
        if opcode in ("fusion", "custom-call"):
            operand_names = re.findall(r"%[\w.\-]+", operands)
            total_bytes += sum(byte_counts.get(buffer, 0) for buffer in (name, *operand_names))
    return total_bytes


def count_bytes(hlo_type):
    return sum(
        ITEM_SIZES.get(dtype, DEFAULT_ITEM_SIZE) * math.prod(map(int, re.findall(r"\d+", shape)))
        for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", hlo_type)
    )
