"""What a running command owns, so that a test can see it all gone."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Footprint:
    processes: list
    shared_memory: set
    command_lines: str

    @staticmethod
    def of(running):
        processes = psutil.Process(running.process.pid).children(recursive=True)
        mapped, command_lines = set(), ""
        for process in processes:
            with contextlib.suppress(psutil.Error):
                mapped |= {Path(m.path) for m in process.memory_maps() if m.path.startswith("/dev/shm/")}
                command_lines += " ".join(process.cmdline()) + "\n"
        return Footprint(processes, mapped, command_lines)

    @property
    def folders(self):
        return {Path(folder) for folder in re.findall(r"/[\w/.-]*/tritongate-\w+", self.command_lines)}

    def live_processes(self):
        def lives(process):
            try:
                return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return False

        return [process for process in self.processes if lives(process)]

    def files_left(self):
        return [path for path in (*self.shared_memory, *self.folders) if path.exists()]
