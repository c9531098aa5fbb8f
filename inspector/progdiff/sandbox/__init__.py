"""Keeps one start of a script inside itself: it may read what is outside, and change nothing there.

A guard process follows the ranks and all their descendants with ptrace, and a seccomp filter stops them at each system
call that names a file, an address or a process. Reads go to the user's files. Whatever is written goes to a folder of
progdiff's, and the guard remembers what was removed or renamed. Connections and signals stay among the followed
processes. This needs no privilege and no namespace, so it works in a default Docker container, and it covers Python,
C++ and child processes alike. The kernel ends every followed process with the guard.

To the guard, a download looks like an upload. So `inside` runs in each Python, and vouches for the requests that read.

It protects against a script's ordinary habits, and is no defence against a hostile one. It knows the system calls of
Linux on x86-64.
"""
