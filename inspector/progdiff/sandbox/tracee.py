"""A thread that is stopped in a system call: its registers and its memory."""

import ctypes
import errno
import os

from progdiff.sandbox.view import error

CONTINUE, UNTIL_CALL_RETURNS, SEIZE, LISTEN = 7, 24, 0x4206, 0x4208
_GET_REGISTERS, _SET_REGISTERS = 12, 13
#: Places in `user_regs_struct`.
_ARGUMENTS, _RESULT, _NUMBER, _STACK, _REGISTER_COUNT = (14, 13, 12, 7, 9, 8), 10, 15, 19, 27
#: A function may use this much below the stack pointer.
_RED_ZONE = 128
_PAGE = 4096

libc = ctypes.CDLL(None, use_errno=True)
libc.ptrace.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
_Registers = ctypes.c_int64 * _REGISTER_COUNT
_Span = ctypes.c_size_t * 2
_buffer = ctypes.create_string_buffer(_PAGE)


def ptrace(request: int, thread: int, data: int = 0) -> None:
    if libc.ptrace(request, thread, None, data) == -1:
        raise error(ctypes.get_errno())


class Tracee:
    def __init__(self, thread: int) -> None:
        self.thread, self._registers = thread, _Registers()
        ptrace(_GET_REGISTERS, thread, ctypes.addressof(self._registers))
        self.number: int = self._registers[_NUMBER]
        self.arguments: list[int] = [self._registers[place] for place in _ARGUMENTS]
        self._free: int = self._registers[_STACK] - _RED_ZONE
        self._is_answered = self._is_altered = False
        #: What the thread is to get in place of the result of its altered call.
        self.result: int | None = None

    def integer(self, index: int) -> int:
        """An argument of C's type `int`."""
        return ctypes.c_int(self.arguments[index]).value

    def read(self, address: int, size: int) -> bytes:
        """At most a page."""
        own, other = _Span(ctypes.addressof(_buffer), size), _Span(address, size)
        one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
        if libc.process_vm_readv(self.thread, own, one, other, one, no_flags) != size:
            raise error(ctypes.get_errno() or errno.EFAULT)
        return ctypes.string_at(_buffer, size)

    def text(self, index: int) -> str:
        """An argument that is a C string."""
        return self.text_at(self.arguments[index], _PAGE)

    def text_at(self, address: int, longest: int = 2**21) -> str:
        """The page after its end may not exist."""
        pieces = b""
        while address and b"\0" not in pieces:
            if len(pieces) > longest:
                raise error(errno.ENAMETOOLONG)
            pieces += self.read(address + len(pieces), _PAGE - (address + len(pieces)) % _PAGE)
        return os.fsdecode(pieces.partition(b"\0")[0])

    def write(self, address: int, data: bytes) -> None:
        """Unlike `process_vm_writev`, this grows the stack where it must."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_WRONLY)
        try:
            os.pwrite(memory, data, address)
        finally:
            os.close(memory)

    def set_argument(self, index: int, value: int | bytes) -> None:
        """Bytes are put on the thread's stack, and passed by their address."""
        if isinstance(value, bytes):
            self._free = (self._free - len(value) - 1) // 16 * 16
            self.write(self._free, value + b"\0")
            value = self._free
        self._registers[_ARGUMENTS[index]], self._is_altered = value, True

    def call_instead(self, number: int, *arguments: int) -> None:
        self._registers[_NUMBER] = number
        for index, value in enumerate(arguments):
            self.set_argument(index, value)

    def answer(self, result: int) -> None:
        """Leave the call out. An error is its negative number."""
        self._restore_arguments()
        self._registers[_NUMBER], self._registers[_RESULT], self._is_answered = -1, result, True

    def _restore_arguments(self) -> None:
        for place, value in zip(_ARGUMENTS, self.arguments):
            self._registers[place] = value

    def resume(self) -> bool:
        """Whether it will stop again as the call returns, for `finish`."""
        if self._is_answered or self._is_altered:
            ptrace(_SET_REGISTERS, self.thread, ctypes.addressof(self._registers))
        stops_again = self._is_altered and not self._is_answered
        ptrace(UNTIL_CALL_RETURNS if stops_again else CONTINUE, self.thread)
        return stops_again

    def finish(self) -> None:
        """Compiled code relies on a system call to leave its arguments' registers alone."""
        ptrace(_GET_REGISTERS, self.thread, ctypes.addressof(self._registers))
        self._restore_arguments()
        self._registers[_NUMBER] = self.number
        if self.result is not None and self._registers[_RESULT] >= 0:
            self._registers[_RESULT] = self.result
        ptrace(_SET_REGISTERS, self.thread, ctypes.addressof(self._registers))
