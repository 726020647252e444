"""A subprocess for the tests of `core.ipc`. Each request is an (action, argument) pair."""

import os
import sys
import time

from ...core.ipc import serve_requests


def main():
    serve_requests(handle_request)


def handle_request(request, progress):
    match request:
        case "echo", value:
            return value
        case "count", total_count:
            return iterate_indices(total_count, progress)
        case "print_and_read", text:
            print(text, flush=True)
            return sys.stdin.read()
        case "raise", error:
            raise error
        case "exit", exit_status:
            os._exit(exit_status)
        case "sleep", seconds:
            time.sleep(seconds)
        case "compute", seconds:
            progress("Computing", 0, 1)
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                pass
    return None


def iterate_indices(total_count, progress):
    for index in range(total_count):
        progress("Counting", index, total_count)
        yield index
