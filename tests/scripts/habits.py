"""A small data-parallel script. Each argument is a habit."""

import atexit
import os
import socket
import sys
import threading
import time

import paddle
import paddle.distributed as dist

has = sys.argv[1:].__contains__
if has("timeouts"):
    socket.setdefaulttimeout(0.001)
if has("forks"):
    if (child := os.fork()) == 0:
        sys.exit(3)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
if has("prints"):
    print(sys.argv, os.environ.get("MY_API_KEY"))
    with open("arguments.txt", "w") as saved:
        saved.write(" ".join(sys.argv))
dist.init_parallel_env()
rank = dist.get_rank()
paddle.seed(rank)
atexit.register(lambda: print("bye", file=open(f"atexit.{rank}", "w")))  # noqa: SIM115


def make(is_wrapped=True):
    model = paddle.nn.Linear(4, 1)
    return paddle.DataParallel(model) if is_wrapped else model, paddle.optimizer.SGD(0.1, parameters=model.parameters())


def train(model, optimizer):
    for _ in range(8 if has("accumulates") else 1):
        model(paddle.randn([2, 4])).square().mean().backward()
    optimizer.step()  # the update
    optimizer.clear_grad()


def save_slowly():
    with open("checkpoint", "w") as file:
        for _ in range(10):
            print("part", file=file, flush=True)
            time.sleep(0.5)


class Broken(paddle.io.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        raise KeyError("no such sample")


main, second = make(), make(is_wrapped=False)
if has("quits"):
    sys.exit(0)
if has("bad-loader"):
    next(iter(paddle.io.DataLoader(Broken())))
for step in range(1, 4 if has("short") else 100):
    train(*main)
    if has("second"):
        train(*second)
    if has("rebuilds") and step % 3 == 0:
        main = make()
    if has("sends") and step >= 5:
        box = paddle.ones([256])
        for call in (dist.send, dist.recv) if has("facing") or rank else (dist.recv, dist.send):
            call(box, 1 - rank)
    if has("exits-hard") and step == 12:
        os._exit(0)
    if has("closes") and step == 12:
        sys.stdout.close()
        break
    if has("saves") and step == 12 and rank == 0:
        threading.Thread(target=save_slowly).start()
    if has("pauses") and step == 3 and rank == 0:
        print("last words", flush=True)
        time.sleep(100)
    if has("fills-disk") and step == 3:
        with open("/dev/full", "w") as full:
            full.write("x")
