"""A thread that is stopped in a system call: its registers and its memory."""

import ctypes
import errno
import os
import struct
from collections.abc import Callable, Generator

from progdiff.sandbox.view import error

CONTINUE, UNTIL_CALL_RETURNS, SEIZE, LISTEN = 7, 24, 0x4206, 0x4208
WORKING_FOLDER = -100
POINTER = struct.Struct("P")
_GET_REGISTERS, _SET_REGISTERS = 12, 13
#: Places in `user_regs_struct`.
_ARGUMENTS, _RESULT, _NUMBER, _INSTRUCTION, _STACK, _REGISTER_COUNT = (14, 13, 12, 7, 9, 8), 10, 15, 16, 19, 27
_SYSCALL_INSTRUCTION_BYTES = 2
#: A function may use this much below the stack pointer.
_RED_ZONE = 128
_PAGE = 4096

libc = ctypes.CDLL(None, use_errno=True)
libc.ptrace.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
_Registers = ctypes.c_int64 * _REGISTER_COUNT
#: System calls that a thread is made to do before its own. It yields each one, and gets its result.
Errand = Generator[tuple[int, list[int | bytes]], int, None]


def ptrace(request: int, thread: int, data: int = 0) -> None:
    if libc.ptrace(request, thread, None, data) == -1:
        raise error(ctypes.get_errno())


def fields_of(path: str) -> dict[str, str]:
    """Of a file in /proc that has a `name: value` on each line."""
    with open(path, errors="replace") as file:
        return {name: value.strip() for name, _, value in (line.partition(":") for line in file)}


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
        #: Called as the call returns, if it has succeeded.
        self.on_success: Callable[[], None] | None = None
        self.errand: Errand | None = None
        #: Whether it stays stopped until the guard ends.
        self.is_held = False

    def integer(self, index: int) -> int:
        """An argument of C's type `int`."""
        return ctypes.c_int(self.arguments[index]).value

    def open_file(self, descriptor: int) -> str:
        """Where it really is."""
        try:
            return os.readlink(f"/proc/{self.thread}/{'cwd' if descriptor == WORKING_FOLDER else f'fd/{descriptor}'}")
        except FileNotFoundError:
            raise error(errno.EBADF) from None

    def read(self, address: int, size: int) -> bytes:
        """Through /proc, since some containers allow ptrace and deny `process_vm_readv`."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        except (OSError, OverflowError):
            raise error(errno.EFAULT) from None
        finally:
            os.close(memory)

    def text(self, index: int) -> str:
        """An argument that is a C string."""
        return self.text_at(self.arguments[index], _PAGE)

    def text_at(self, address: int, longest: int = 2**21) -> str:
        """The page after its end may not exist."""
        pieces = b""
        while address and b"\0" not in pieces:
            if len(pieces) > longest:
                raise error(errno.ENAMETOOLONG)
            piece = self.read(address + len(pieces), _PAGE - (address + len(pieces)) % _PAGE)
            if not piece:
                raise error(errno.ESRCH)
            pieces += piece
        return os.fsdecode(pieces.partition(b"\0")[0])

    def pointers(self, index: int) -> list[int]:
        """An argument that is an array of them, up to its null."""
        found: list[int] = []
        while self.arguments[index]:
            (pointer,) = POINTER.unpack(self.read(self.arguments[index] + len(found) * POINTER.size, POINTER.size))
            if not pointer:
                break
            found.append(pointer)
        return found

    def write(self, address: int, data: bytes) -> None:
        """Unlike `process_vm_writev`, this grows the stack where it must."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_WRONLY)
        try:
            os.pwrite(memory, data, address)
        finally:
            os.close(memory)

    def push(self, data: bytes) -> int:
        """Put it on the thread's stack, with a null after it. Returns its address."""
        self._free = (self._free - len(data) - 1) // 16 * 16
        self.write(self._free, data + b"\0")
        return self._free

    def set_argument(self, index: int, value: int | bytes) -> None:
        """Bytes are passed by their address."""
        self._registers[_ARGUMENTS[index]] = self.push(value) if isinstance(value, bytes) else value
        self._is_altered = True

    def call_instead(self, number: int, *arguments: int | bytes) -> None:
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
        stops_again = (self._is_altered or self.on_success is not None) and not self._is_answered
        ptrace(UNTIL_CALL_RETURNS if stops_again else CONTINUE, self.thread)
        return stops_again

    def finish(self) -> int:
        """The call's result. Compiled code relies on a system call to leave its arguments' registers alone."""
        ptrace(_GET_REGISTERS, self.thread, ctypes.addressof(self._registers))
        result: int = self._registers[_RESULT]
        self._restore_arguments()
        self._registers[_NUMBER] = self.number
        if self.errand:  # the thread's own call is still to come
            self._registers[_INSTRUCTION] -= _SYSCALL_INSTRUCTION_BYTES
            self._registers[_RESULT] = self.number
        elif result >= 0:
            self._registers[_RESULT] = result if self.result is None else self.result
            if self.on_success:
                self.on_success()
        ptrace(_SET_REGISTERS, self.thread, ctypes.addressof(self._registers))
        return result
