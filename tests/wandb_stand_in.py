"""A stand-in for W&B's server on loopback, which answers just enough for the real client."""

import contextlib
import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class StandIn(ThreadingHTTPServer):
    """Keeps what the client sends in `runs`, `history` and `summaries`, each by the run's id."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}
        self.history = {}
        self.summaries = {}
        self.artifacts = []
        self.deleted = {}  # the HTTP status with which each deleted id is refused
        self.is_answering = threading.Event()
        self.is_answering.set()

    def environment(self, home):
        """Return the variables that send the client here, and keep it from asking anyone else."""
        folders = ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")
        return dict.fromkeys(folders, str(home)) | {
            "NETRC": str(home / "netrc"),
            "WANDB_MODE": "online",
            "WANDB_API_KEY": "0" * 40,
            "WANDB_BASE_URL": self.url,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB__DISABLE_META": "true",
            "WANDB__DISABLE_STATS": "true",
            "WANDB__DISABLE_MACHINE_INFO": "true",
            "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": self.url,
        }

    def handle_error(self, request, client_address):
        """Say nothing of a client that has given up."""

    def query(self, operation, variables):
        """Return the status and the body of the answer to a GraphQL request."""
        data = {}
        name = variables.get("name")
        if operation == "UpsertBucket":
            name = name or variables["id"]
            if name in self.deleted:
                message = f"run {name} was previously created and deleted; try a new run id"
                return self.deleted[name], {"errors": [{"message": message}]}
            run = self.runs.setdefault(name, {})
            run |= {key: value for key, value in variables.items() if value is not None}
            project = {"name": run.get("project"), "entity": {"name": run.get("entity") or "me"}}
            data = {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        elif operation == "RunResumeStatus":
            data = {"model": {"bucket": self._resume_status(name)}}
        elif operation == "CreateRunFiles":
            data = {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": []}}
        elif operation == "ArtifactType":
            data = {"project": None}
        elif operation == "CreateArtifact":
            # An artifact that is committed already needs no upload.
            self.artifacts.append(variables.get("input", variables))
            artifact = {"id": "1", "state": "COMMITTED", "artifactSequence": {}}
            data = {"createArtifact": {"artifact": artifact}}
        elif "Viewer" in operation:
            data = {"viewer": {"id": "me", "entity": "me", "username": "me", "flags": "{}"}}
        return 200, {"data": data}

    def _resume_status(self, name):
        if name not in self.runs:
            return None
        rows = self.history.get(name, [])
        return {
            "id": name,
            "name": name,
            "config": self.runs[name]["config"],
            "wandbConfig": '{"t": {}}',
            "summaryMetrics": json.dumps(self.summaries.get(name, {})),
            "historyLineCount": len(rows),
            "eventsLineCount": 0,
            "logLineCount": 0,
            "historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]),
            "eventsTail": "[]",
        }

    def stream(self, name, files):
        for line in files.get("wandb-history.jsonl", {}).get("content", []):
            self.history.setdefault(name, []).append(json.loads(line))
        for line in files.get("wandb-summary.json", {}).get("content", []):
            self.summaries[name] = json.loads(line)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.server.is_answering.wait()
        status, answer = 200, {}
        if self.path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
            status, answer = self.server.query(operation, request.get("variables") or {})
        elif self.path.endswith("/file_stream"):
            self.server.stream(self.path.split("/")[-2], json.loads(body).get("files") or {})
        encoded = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(encoded)))
        self.end_headers()
        self.wfile.write(encoded)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve(server):
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield server
    finally:
        server.is_answering.set()
        server.shutdown()
        server.server_close()
