"""Gives one start of a script a private view of the file system.

A guard process follows the ranks and all their descendants with ptrace, and a seccomp filter stops them at each system
call that names a file. Reads go to the user's files. Whatever is written goes to a folder of progdiff's, and the guard
remembers what was removed or renamed. This needs no privilege and no namespace, so it works in a default Docker
container, and it covers Python, C++ and child processes alike. The kernel ends every followed process with the guard.

It protects against a script's ordinary habits, and is no defence against a hostile one. It does not see what a script
asks of a server or a daemon. It knows the system calls of Linux on x86-64.
"""
