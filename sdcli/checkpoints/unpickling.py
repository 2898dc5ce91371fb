"""Interprets a PyTorch pickle without Python's unpickler.

A pickle executes code by naming functions to call. This module imports no name: it only records the arguments of the
few functions that rebuild tensors. A restricted `pickle.Unpickler` could do the same, but a few bytes of input can make
it exhaust memory, hang or crash. This module therefore copies no container and hashes only strings.
"""

import pickletools
from collections.abc import Sequence
from typing import Any, NamedTuple

from sdcli.checkpoints.formats import FORMATS, SCALAR_FORMATS, Format, make_unreadable_format
from sdcli.checkpoints.limits import check_limit
from sdcli.checkpoints.tensors import validate_sizes

MAX_INSTRUCTIONS = 5_000_000  # a tensor takes about 30
STORAGE_FORMATS = {
    "DoubleStorage": "F64",
    "FloatStorage": "F32",
    "HalfStorage": "F16",
    "BFloat16Storage": "BF16",
    "LongStorage": "I64",
    "IntStorage": "I32",
    "ShortStorage": "I16",
    "CharStorage": "I8",
    "ByteStorage": "U8",
    "BoolStorage": "BOOL",
    "UntypedStorage": "U8",
}
TORCH_FORMATS = {storage: FORMATS[name] for storage, name in STORAGE_FORMATS.items()} | {
    storage_format.torch_name: storage_format for storage_format in SCALAR_FORMATS
}


def _count_operands(opcode: pickletools.OpcodeInfo) -> tuple[bool, int]:
    """Return whether `opcode` pops every value above the last mark, and how many other values it pops."""
    if pickletools.markobject in opcode.stack_before:
        return True, opcode.stack_before.index(pickletools.markobject)
    return False, len(opcode.stack_before)


OPERAND_COUNTS = {opcode: _count_operands(opcode) for opcode in pickletools.opcodes}


class GlobalName(NamedTuple):
    """The name of a class or function, without its module."""

    text: str

    @property
    def format(self) -> Format:
        if self.text not in TORCH_FORMATS:
            raise ValueError(f"a tensor has the unknown type {self.text[:40]}")
        return TORCH_FORMATS[self.text]


class Storage(NamedTuple):
    key: str
    format: Format
    nbytes: int


class TensorView(NamedTuple):
    storage: Storage
    storage_offset: int
    shape: Sequence[int]
    strides: Sequence[int]
    format: Format


class Instance(dict[str, Any]):
    """A placeholder for an object of any class, such as trainer state, a callback or a dictionary subclass."""

    constructor: object = None


def _set_items(target: Any, items: Sequence[Any]) -> Any:
    """Add `items`, which alternate keys and values, to `target` if it is a dictionary. Returns `target`."""
    if isinstance(target, dict):
        target.update((key, value) for key, value in zip(items[::2], items[1::2], strict=True) if type(key) is str)
    return target


def _simulate_call(constructor: Any, arguments: Any) -> Any:
    """Return a description of the result of `constructor(*arguments)`, without calling it."""
    match constructor, arguments:
        case GlobalName("_rebuild_from_type_v2"), (rebuild, _, rebuild_arguments, _):  # a tensor that has attributes
            constructor, arguments = rebuild, rebuild_arguments
    match constructor, arguments:
        case GlobalName("_rebuild_tensor" | "_rebuild_tensor_v2"), (Storage() as storage, start, shape, strides, *_):
            return TensorView(storage, start, shape, strides, storage.format)
        case GlobalName("_rebuild_tensor_v3"), (Storage() as data, start, shape, strides, _, _, GlobalName(name), *_):
            storage_format = TORCH_FORMATS.get(name) or make_unreadable_format(name[:40])
            return TensorView(data, start, shape, strides, storage_format)
        case GlobalName("_rebuild_parameter" | "_rebuild_parameter_with_state"), (tensor, *_):
            return tensor
    instance = Instance()
    instance.constructor = constructor
    match constructor, arguments:
        case GlobalName("OrderedDict"), (list(pairs),):  # as Python 2 wrote it
            _set_items(instance, [item for key, value in pairs for item in (key, value)])
            pairs.clear()
    return instance


def _resolve_persistent_id(persistent_id: Any, storages: dict[str, Storage]) -> Storage | GlobalName | None:
    """Return the storage or class that `persistent_id` refers to. A new storage is added to `storages`."""
    match persistent_id:
        case ("storage", GlobalName() as type_name, str(key), _, length, *extra) if extra in ([], [None]):
            nbytes = type_name.format.count_bytes(*validate_sizes([length]))
            return storages.setdefault(key, Storage(key, type_name.format, nbytes))
        case ("storage", *_):
            raise ValueError("a storage has an unknown persistent ID format")
        case ("module", GlobalName() as type_name, *_):  # before torch 1.6, a class was saved with its source code
            return type_name
    return None


def _evaluate_instruction(instruction: str, argument: Any, operands: list[Any]) -> Any:
    """Return the value that `instruction` pushes, given its inline `argument` and its stack `operands`."""
    match instruction:
        case "EMPTY_TUPLE" | "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
            return tuple(operands)
        case "REDUCE" | "NEWOBJ":
            return _simulate_call(*operands)
        case "EMPTY_DICT" | "DICT":
            return _set_items({}, operands)
        case "SETITEM" | "SETITEMS":
            return _set_items(operands[0], operands[1:])
        case "EMPTY_LIST" | "LIST":
            return operands
        case "APPEND" | "APPENDS":
            if type(operands[0]) is list:
                operands[0] += operands[1:]
            return operands[0]
        case "GLOBAL":
            return GlobalName(argument.rpartition(" ")[2])
        case "STACK_GLOBAL":
            return GlobalName(operands[1] if type(operands[1]) is str else "")
        case "BUILD":
            match operands:
                # The original textual-inversion trainer stored its vectors in a ParameterDict.
                case Instance(constructor=GlobalName("ParameterDict")), {"_parameters": dict(vectors)}:
                    operands[0].update(vectors)
                    vectors.clear()
            return operands[0]
    return argument  # a number or a string; None for any value that a state dict does not need


def unpickle(stream: Any, storages: dict[str, Storage]) -> Any:
    """Return the next pickle in `stream`, and add the storages that it references to `storages`."""
    stack: list[Any] = []
    saved_stacks: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for instruction_count, (opcode, argument, _) in enumerate(pickletools.genops(stream), start=1):
        check_limit(MAX_INSTRUCTIONS, instruction_count, "pickle instructions")
        match opcode.name:
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                saved_stacks.append(stack)
                stack = []
            case "BINPERSID":
                stack.append(_resolve_persistent_id(stack.pop(), storages))
            case "PUT" | "GET" | "DUP" | "PERSID":
                raise ValueError(f"it uses the pickle opcode {opcode.name}, which PyTorch does not write")
            case "STOP":
                break
            case instruction:
                pops_to_mark, operand_count = OPERAND_COUNTS[opcode]
                marked_operands, stack = (stack, saved_stacks.pop()) if pops_to_mark else ([], stack)
                operands = [stack.pop() for _ in range(operand_count)][::-1] + marked_operands
                if opcode.stack_after:
                    stack.append(_evaluate_instruction(instruction, argument, operands))
    return stack.pop()
