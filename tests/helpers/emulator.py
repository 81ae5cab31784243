"""Runs the C back end's kernels as an ARM processor would: built by a cross compiler, and run under qemu-user."""

import ctypes
import shutil
import subprocess
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from mpipar._backends.c import library
from mpipar._backends.c.frame import CFrame

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"

# Its arguments are a file of numbers, and a library and a name for each kernel. The file has the counts of calls and
# of slots, each slot's offset in the file, and the driver's table, which names kernels by their places as arguments.
RUNNER = """
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int count, char **arguments) {
    int file = open(arguments[1], O_RDWR);
    i64 *numbers = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    i64 *table = numbers + 2 + numbers[1], *call = table;
    char *slots[numbers[1]];
    for (i64 i = 0; i < numbers[1]; i++) slots[i] = (char *)numbers + numbers[2 + i];
    for (i64 i = 0; i < numbers[0]; i++, call += 5 + 2 * call[3] + call[4])
        call[0] = (i64)dlsym(dlopen(arguments[2 + 2 * call[0]], RTLD_NOW), arguments[3 + 2 * call[0]]);
    run(table, numbers[0], slots);
    return 0;
}
"""


def emulate_arm(monkeypatch, folder):
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        pytest.skip(f"needs {COMPILER} and {EMULATOR}")
    source, kernels = library.fixed_source("driver.c", None) + RUNNER, []
    subprocess.run([COMPILER, "-x", "c", "-", "-o", folder / "runner", "-ldl"], input=source.encode(), check=True)

    def find(path, name):
        kernels.extend((path, name))
        return len(kernels) // 2 - 1

    class Frame(CFrame):
        def place(self, storages, moved):
            super().place(storages, moved)
            self.storages = storages

        def action(self, calls):
            return partial(self.emulate, *self._entries(calls)) if calls[0] in self._launches else super().action(calls)

        def emulate(self, table, count):
            sizes = [8 * (2 + len(self.storages) + len(table)), *(storage.nbytes for storage in self.storages)]
            ends = np.cumsum([-(-size // 64) * 64 for size in sizes])
            image = np.memmap(folder / "memory", np.uint8, "w+", shape=int(ends[-1]))
            image[: sizes[0]].view(np.int64)[:] = [count, len(self.storages), *ends[:-1], *table]
            places = [(image.ctypes.data + int(start), storage) for start, storage in zip(ends, self.storages)]
            for address, storage in places:
                ctypes.memmove(address, storage.address, storage.nbytes)
            command = [EMULATOR, "-L", "/usr/aarch64-linux-gnu", folder / "runner", folder / "memory", *kernels]
            subprocess.run(command, check=True, timeout=120)
            for address, storage in places:
                ctypes.memmove(storage.address, address, storage.nbytes)

    library.driver()  # the host's, before the compiler changes
    monkeypatch.setenv("CC", COMPILER)
    monkeypatch.setattr(library, "_ctypes", SimpleNamespace(dlopen=str, dlsym=find, dlclose=str))
    monkeypatch.setattr("mpipar._backends.c.backend.CFrame", Frame)
