"""Builds native functions for this CPU through LLVM, so that installing needs no compiler.

A kernel is a Python function that runs once, on `Value`s, and so writes its own code. That takes
some tens of milliseconds, and nothing is kept on disk. Every argument is a 64-bit integer, even an
address, and nothing checks them: a kernel's Python wrapper must. The result releases the GIL.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numpy.typing import NDArray

Array = NDArray[Any]
Ids = NDArray[np.int64]

_INT64 = ir.IntType(64)
_POINTER = ir.PointerType()


@dataclass(frozen=True)
class Value:
    """An unsigned integer, or a vector of them. Arithmetic wraps around, lane by lane."""

    code: "Code"
    llvm: Any

    def __add__(self, other: "Value | int") -> "Value":
        return self._apply("add", other)

    def __sub__(self, other: "Value | int") -> "Value":
        return self._apply("sub", other)

    def __mul__(self, other: "Value | int") -> "Value":
        return self._apply("mul", other)

    def __and__(self, other: "Value | int") -> "Value":
        return self._apply("and_", other)

    def __or__(self, other: "Value | int") -> "Value":
        return self._apply("or_", other)

    def __rshift__(self, other: "Value | int") -> "Value":
        return self._apply("lshr", other)

    def __lt__(self, other: "Value | int") -> "Value":
        return self._apply("icmp_unsigned", other, "<")

    def __le__(self, other: "Value | int") -> "Value":
        return self._apply("icmp_unsigned", other, "<=")

    def at_most(self, other: "Value") -> "Value":
        return Value(
            self.code, self.code.builder.select((self < other).llvm, self.llvm, other.llvm)
        )

    def differs(self, other: "Value | int") -> "Value":
        """One bit per lane."""
        return self._apply("icmp_unsigned", other, "!=")

    def view(self, bits: int, lanes: int = 0) -> "Value":
        """The same bits in other lanes. Without `lanes`, as one integer."""
        return Value(self.code, self.code.builder.bitcast(self.llvm, _type(bits, lanes)))

    def widen(self) -> "Value":
        """To 64 bits in each lane."""
        wide = _type(64, getattr(self.llvm.type, "count", 0))
        return Value(self.code, self.code.builder.zext(self.llvm, wide))

    def pick(self, other: "Value", lanes: Sequence[int]) -> "Value":
        """Those lanes of this vector and the other, laid end to end."""
        order = ir.Constant(_type(32, len(lanes)), list(lanes))
        return Value(self.code, self.code.builder.shuffle_vector(self.llvm, other.llvm, order))

    def _apply(self, operation: str, other: "Value | int", *first: str) -> "Value":
        right = other.llvm if isinstance(other, Value) else ir.Constant(self.llvm.type, other)
        return Value(self.code, getattr(self.code.builder, operation)(*first, self.llvm, right))


class Variable:
    """Carries a `Value` through a loop or a branch."""

    def __init__(self, first: Value) -> None:
        self._code = first.code
        with self._code.builder.goto_entry_block():
            self._slot = self._code.builder.alloca(first.llvm.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._code.builder.store(new.llvm, self._slot)


class Code:
    """The function that is being written."""

    def __init__(self, function: ir.Function) -> None:
        self.builder = ir.IRBuilder(function.append_basic_block())

    def constant(self, number: int, lanes: int = 0) -> Value:
        return Value(self, ir.Constant(_type(64, lanes), number))

    def vector(self, lanes: Sequence[Value]) -> Value:
        vector = ir.Constant(ir.VectorType(lanes[0].llvm.type, len(lanes)), None)
        for at, lane in enumerate(lanes):
            vector = self.builder.insert_element(vector, lane.llvm, _INT64(at))
        return Value(self, vector)

    def load(self, address: Value, bits: int = 64, lanes: int = 0) -> Value:
        loaded = self.builder.load(self._pointer(address), align=1, typ=_type(bits, lanes))
        return Value(self, loaded)

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.llvm, self._pointer(address), align=1)

    def copy(self, target: Value, source: Value, size: Value) -> None:
        pointers = [self._pointer(target), self._pointer(source)]
        self._intrinsic("llvm.memcpy.p0.p0.i64", *pointers, size.llvm, ir.IntType(1)(0))

    def prefetch(self, address: Value) -> None:
        """Any address will do: it never faults."""
        read, all_caches, data = (ir.IntType(32)(number) for number in (0, 3, 1))
        self._intrinsic("llvm.prefetch.p0", self._pointer(address), read, all_caches, data)

    def when(self, condition: Value) -> Any:
        """A context manager, for the code that runs only if the condition holds."""
        return self.builder.if_then(condition.llvm)

    @contextlib.contextmanager
    def loop(self, start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
        """Like a `for` over a `range`."""
        index = Variable(start)
        with self._while(lambda: index.value < stop):
            yield index.value
            index.value += step

    @contextlib.contextmanager
    def for_set_lanes(self, bits: Value) -> Iterator[Value]:
        """Loops over the numbers of the lanes in which a comparison was true."""
        left = Variable(bits.view(bits.llvm.type.count).widen())
        with self._while(lambda: left.value.differs(0)):
            yield Value(self, self.builder.cttz(left.value.llvm, ir.IntType(1)(1)))
            left.value &= left.value - 1

    @contextlib.contextmanager
    def _while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().llvm, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    def _pointer(self, address: Value) -> Any:
        return self.builder.inttoptr(address.llvm, _POINTER)

    def _intrinsic(self, name: str, *arguments: Any) -> None:
        module = self.builder.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(ir.VoidType(), [a.type for a in arguments]), name)
        self.builder.call(module.globals[name], arguments)


def compile_kernel(write: Callable[..., Value | None], arguments: int) -> Callable[..., int]:
    """Calls `write(code, *values)`. What that returns is the kernel's result."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(_INT64, [_INT64] * arguments), "kernel")
    code = Code(function)
    result = write(code, *(Value(code, argument) for argument in function.args))
    code.builder.ret((result or code.constant(0)).llvm)

    machine, parsed = _target()(), binding.parse_assembly(str(module))
    parsed.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()  # Keeps variables in registers.
    passes.add_instruction_combine_pass()
    passes.run(parsed, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    engine = binding.create_mcjit_compiler(parsed, machine)
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arguments)
    kernel: Any = signature(engine.get_function_address("kernel"))
    engine.detach()  # The code is never freed, since a thread may still run it at exit.
    return kernel  # type: ignore[no-any-return]


@functools.cache
def _target() -> Callable[[], Any]:
    """Makes target machines for this CPU. An engine takes over the one that it is given."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return functools.partial(
        binding.Target.from_triple(binding.get_process_triple()).create_target_machine,
        cpu=binding.get_host_cpu_name(),
        features=binding.get_host_cpu_features().flatten(),
        jit=True,
    )


def _type(bits: int, lanes: int) -> Any:
    return ir.VectorType(ir.IntType(bits), lanes) if lanes else ir.IntType(bits)
