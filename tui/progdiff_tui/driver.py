"""Terminal input that answers Esc at once."""

import os
import select
from codecs import getincrementaldecoder

from textual._xterm_parser import XTermParser
from textual.drivers.linux_driver import LinuxDriver

_ESCAPE = b"\x1b"
#: Esc in the kitty keyboard protocol, where it cannot be the start of another key.
_UNAMBIGUOUS_ESCAPE = b"\x1b[27u"
#: A terminal writes a key's bytes together, so an escape byte that stays alone this long is the Esc key.
_ESCAPE_SECONDS = 0.01
_POLL_SECONDS = 0.1


def read_input(terminal: int) -> bytes:
    data = os.read(terminal, 4096)
    is_escape_key = data == _ESCAPE and not select.select([terminal], [], [], _ESCAPE_SECONDS)[0]
    return _UNAMBIGUOUS_ESCAPE if is_escape_key else data


class QuickEscapeDriver(LinuxDriver):
    """Textual's own driver notices a lone Esc at its next poll, 100 ms later, whatever its ESCDELAY."""

    def run_input_thread(self) -> None:
        parser, decode = XTermParser(), getincrementaldecoder("utf-8")(errors="replace").decode
        while not self.exit_event.is_set():
            if select.select([self.fileno], [], [], _POLL_SECONDS)[0]:
                if not (data := read_input(self.fileno)):
                    return
                if text := decode(data):  # the parser would take "" for the end of the input
                    for message in parser.feed(text):
                        self.process_message(message)
            for message in parser.tick():
                self.process_message(message)
        # Input left unread would reach the shell.
        if select.select([self.fileno], [], [], _POLL_SECONDS)[0]:
            os.read(self.fileno, 4096)
