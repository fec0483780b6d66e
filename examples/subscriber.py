#!/usr/bin/env python3
"""Follow a job's gates to its end, whichever servers die meanwhile.

    FORTE_CLUSTER=DIR examples/subscriber.py JOB

It needs only the standard library, and exits with the job's status.
"""

import http.client
import itertools
import json
import os
import ssl
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

Event = dict[str, Any]

# A live server sends something every ten seconds.
SILENCE_SECONDS = 25
TRY_ANOTHER_SERVER = 503


def connect(cluster: Path, endpoint: str) -> http.client.HTTPConnection:
    url = urlsplit(endpoint)
    if url.scheme == "http":
        return http.client.HTTPConnection(url.netloc, timeout=SILENCE_SECONDS)
    tls = ssl.create_default_context(cafile=cluster / "ca.pem")
    return http.client.HTTPSConnection(url.netloc, timeout=SILENCE_SECONDS, context=tls)


def messages(reply: http.client.HTTPResponse) -> Iterator[dict[str, str]]:
    """Yield the fields of each server-sent event, once a blank line shows that it is whole."""
    fields: dict[str, str] = {}
    for line in reply:
        if line == b"\n":
            yield fields
            fields = {}
        elif line.endswith(b"\n"):
            name, _, value = line[:-1].decode().partition(": ")
            fields[name] = value


def check(status: int, body: str | bytes) -> None:
    """Give up on a refusal that every other server would repeat."""
    if status != TRY_ANOTHER_SERVER:
        sys.exit(json.loads(body)["error"]["message"])


def follow(cluster: Path, query: str) -> Iterator[Event]:
    """Yield each event once and in order, from one server after another."""
    access = json.loads((cluster / "cluster.json").read_text())
    headers = {"Authorization": f"Bearer {access['token']}", "Last-Event-ID": "0"}
    for endpoint in itertools.cycle(access["endpoints"]):
        try:
            with closing(connect(cluster, endpoint)) as server:
                server.request("GET", f"/v1/events?{query}", headers=headers)
                reply = server.getresponse()
                if reply.status != http.HTTPStatus.OK:
                    check(reply.status, reply.read())
                for message in messages(reply):
                    headers["Last-Event-ID"] = message.get("id", headers["Last-Event-ID"])
                    if message.get("event") == "error":
                        check(json.loads(message["data"])["status"], message["data"])
                    elif "data" in message:
                        yield json.loads(message["data"])
        except (OSError, http.client.HTTPException) as error:
            print(f"{endpoint}: {error}", file=sys.stderr)
        time.sleep(0.1)


def main() -> None:
    if len(sys.argv) != 2 or not sys.argv[1].isdigit() or "FORTE_CLUSTER" not in os.environ:
        sys.exit(__doc__)
    query = f"job={sys.argv[1]}&type=gate.opened,job.ended"
    for event in follow(Path(os.environ["FORTE_CLUSTER"]), query):
        if event["type"] == "gate.opened":
            print(f"gate {event['gate']} opened", flush=True)
        else:
            print(f"job {event['job']} {event['state']}")
            sys.exit(event["exit_code"])


if __name__ == "__main__":
    main()
