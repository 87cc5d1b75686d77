"""A caller to kill, freeze or interrupt: `python -m tests.features.deadlines.caller ADDRESS ID`."""

import sys
import threading

from retoma import SyncClient

if __name__ == "__main__":
    address, id = sys.argv[1:]
    client = SyncClient(address)
    try:
        client.execute("hanging", id, id=id)
    except KeyboardInterrupt:
        # Neither closing the client nor ending the process is what hangs up.
        print("interrupted", flush=True)
        threading.Event().wait(60)
