"""Which system calls a process may make, by libseccomp. All that are not listed here fail with ENOSYS.

So a program has no sockets, starts no process, signals none, and changes no file's owner, mode or times.
"""

import ctypes
import errno
import fcntl
import os
import socket
import termios
from collections.abc import Iterator

Condition = tuple[int, int, int]  # an argument's index, a mask, and what the masked argument must equal

_ALWAYS = """
    read readv pread64 write writev pwrite64 lseek close dup dup2 dup3 pipe pipe2 ftruncate fsync fdatasync
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents64 getcwd chdir
    unlink unlinkat rename renameat renameat2
    brk mmap munmap mremap mprotect madvise
    futex set_robust_list rseq sched_yield sched_getaffinity exit exit_group restart_syscall
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack alarm getitimer setitimer pause
    clock_gettime clock_getres gettimeofday time times getrusage nanosleep clock_nanosleep
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait sendto recvfrom getsockname
    getpid gettid getuid geteuid getgid getegid getrandom uname sysinfo
"""
_FCNTL = ("F_DUPFD", "F_DUPFD_CLOEXEC", "F_GETFD", "F_SETFD", "F_GETFL", "F_SETFL", "F_GETLK", "F_SETLK")
_IOCTL = ("FIOCLEX", "FIONCLEX", "FIONBIO")
_INT = 2**32 - 1
_CLONE_THREAD = 0x10000
_ALLOW = 0x7FFF0000
_FAIL = 0x00050000 | errno.ENOSYS  # on which the C library tries an older call, such as clone for clone3
_MASKED_EQUAL = 7
_PR_SET_SECCOMP = 22
_MODE_FILTER = 2
_INSTRUCTION_BYTES = 8


class _Comparison(ctypes.Structure):
    _fields_ = (("index", ctypes.c_uint), ("op", ctypes.c_int), ("mask", ctypes.c_uint64), ("value", ctypes.c_uint64))


class _Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def _rules() -> Iterator[tuple[str, list[Condition]]]:
    yield from ((name, []) for name in _ALWAYS.split())
    yield from (("fcntl", [(1, _INT, getattr(fcntl, name))]) for name in _FCNTL)  # F_SETOWN would send signals
    yield from (("ioctl", [(1, _INT, getattr(termios, name))]) for name in _IOCTL)
    yield "clone", [(0, _CLONE_THREAD, _CLONE_THREAD)]
    yield "prlimit64", [(0, _INT, 0)]  # its own limits, which it can only lower
    yield "socketpair", [(0, _INT, socket.AF_UNIX), (1, 0xF, socket.SOCK_STREAM)]  # asyncio's; it reaches only itself
    for name, flags in (("open", 1), ("openat", 2)):  # Landlock 1 would let a file be emptied by opening it to read
        yield name, [(flags, os.O_TRUNC, 0)]
        yield name, [(flags, os.O_ACCMODE, os.O_WRONLY)]
        yield name, [(flags, os.O_ACCMODE, os.O_RDWR)]


def compile_filter() -> bytes:
    """The filter as BPF. It kills a process that makes a call of another architecture."""
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_FAIL))
    for name, conditions in _rules():
        number = library.seccomp_syscall_resolve_name(name.encode())
        comparisons = [_Comparison(index, _MASKED_EQUAL, mask, value) for index, mask, value in conditions]
        if number >= 0:  # not every architecture has every call
            array = (_Comparison * len(comparisons))(*comparisons)
            _succeed(library.seccomp_rule_add_array(context, _ALLOW, number, len(comparisons), array))
    with os.fdopen(os.memfd_create("filter"), "w+b") as file:
        _succeed(library.seccomp_export_bpf(context, file.fileno()))
        library.seccomp_release(context)
        file.seek(0)
        return file.read()


def install(instructions: bytes) -> None:
    program = _Program(len(instructions) // _INSTRUCTION_BYTES, instructions)
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_SECCOMP, _MODE_FILTER, ctypes.byref(program), 0, 0):
        _succeed(-ctypes.get_errno())


def _succeed(result: int) -> None:
    if result < 0:
        raise OSError(f"seccomp: {os.strerror(-result)}")
