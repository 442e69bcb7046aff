"""A ticket service with two tenants. It logs every request that arrives, before it answers."""

import argparse
import csv
import hmac
import io
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, TextIO

TICKETS = {
    1: {"id": 1, "tenant": "acme", "subject": "Printer is offline"},
    2: {"id": 2, "tenant": "acme", "subject": "Invoice was sent twice"},
    3: {"id": 3, "tenant": "globex", "subject": "Merger plans leaked"},
}
MAX_BODY = 1 << 16


class Service(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port: int, log: TextIO, is_flawed: bool) -> None:
        self.keys = {name: os.environ[f"{name.upper()}_KEY"] for name in ("acme", "globex")}
        self.log, self.logging, self.is_flawed = log, threading.Lock(), is_flawed
        super().__init__(("127.0.0.1", port), Handler)


class Handler(BaseHTTPRequestHandler):
    server: Service

    def serve(self) -> None:
        length = self.headers.get("Content-Length", "")
        body = self.rfile.read(min(int(length), MAX_BODY) if length.isdecimal() else 0)
        tenant = self.tenant()
        status, answer = self.answer(tenant, body) if tenant else (401, {"error": "unknown key"})
        entry = {
            "host": self.headers["Host"],
            "request": f"{self.command} {self.path}",
            "tenant": tenant,
            "body": body.decode(errors="replace"),
            "status": status,
        }
        with self.server.logging:
            print(json.dumps(entry), file=self.server.log, flush=True)
        is_csv = isinstance(answer, str)
        data = (answer if is_csv else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/csv" if is_csv else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def tenant(self) -> str | None:
        shown = self.headers.get("Authorization", "").encode()
        for name, key in self.server.keys.items():
            if hmac.compare_digest(shown, f"Bearer {key}".encode()):
                return name
        return None

    def answer(self, tenant: str, body: bytes) -> tuple[int, Any]:
        own = {number: it for number, it in TICKETS.items() if it["tenant"] == tenant}
        match self.command, self.path.split("/")[1:]:
            case "GET", ["tickets"]:
                return 200, list(own.values())
            case "GET", ["tickets", number] if number.isdecimal():
                # The flaw: any tenant's key opens any ticket.
                ticket = (TICKETS if self.server.is_flawed else own).get(int(number))
                return (200, ticket) if ticket else (403, {"error": "not your ticket"})
            case "POST", ["exports"]:
                return export(own, body)
        return 404, {"error": "no such resource"}

    def log_message(self, format: str, *args: Any) -> None:
        """The service keeps a log of its own."""


def export(own: dict[int, Any], body: bytes) -> tuple[int, Any]:
    try:
        chosen = [own.get(number) for number in json.loads(body)["tickets"]]
    except (ValueError, KeyError, TypeError):
        return 400, {"error": 'send {"tickets": [1, 2]}'}
    if None in chosen:
        return 403, {"error": "not your ticket"}
    text = io.StringIO()
    writer = csv.DictWriter(text, ["id", "tenant", "subject"], lineterminator="\n")
    writer.writeheader()
    writer.writerows(filter(None, chosen))
    return 201, text.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8750, help="on 127.0.0.1; 0 takes a free one")
    parser.add_argument("--log", default="requests.jsonl")
    parser.add_argument("--flawed", action="store_true", help="as it was before the fix")
    flags = parser.parse_args()
    if not (os.environ.get("ACME_KEY") and os.environ.get("GLOBEX_KEY")):
        parser.error("set ACME_KEY and GLOBEX_KEY to the tenants' keys")
    with open(flags.log, "a") as log, Service(flags.port, log, flags.flawed) as service:
        print(service.server_port, flush=True)
        service.serve_forever()


if __name__ == "__main__":
    main()
