"""Draws a trace, or Claude Code's stream-json, as a tree."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from rich.text import Text
from rich.tree import Tree

from fumehood import InvalidRequest
from fumehood._base.quoting import escape
from fumehood.agent.trace import File, TraceRecord, parse, read

_WIDEST = 160
_CLAUDE = ("system", "assistant", "user", "result")


def draw(path: File) -> Tree:
    """Gives a tree for `rich.print`. Raises InvalidRequest for a file of neither kind."""
    records = read(path)
    if records and records[0].get("type") == "start":
        return _FumehoodDrawing().draw(records)
    if any(record.get("type") in _CLAUDE for record in records):
        return _ClaudeCodeDrawing().draw(records)
    raise InvalidRequest(
        f"{path} holds no trace; give a run's trace or stream-json in UTF-8, "
        "as JSON lines or one whole array"
    )


def _line(*parts: object, style: str = "") -> Text:
    """All text passes through here. `Text` reads no markup."""
    texts = (str(part).strip() for part in parts if part is not None)
    short = (text[:_WIDEST] + "..." * (len(text) > _WIDEST) for text in texts if text)
    return Text(escape(" · ".join(short)), style)


def _amounts(tokens: int, cost: float | None, seconds: float | None) -> str:
    time = "" if seconds is None else f" · {seconds:.1f} s"
    return f"{tokens:,} tokens" + ("" if cost is None else f" · ${cost:.4f}") + time


class _Drawing:
    def __init__(self) -> None:
        self.root = Tree("")
        self.calls: dict[str, Tree] = {}
        self.open: dict[str, Tree] = {}

    def fill(self, records: Iterable[TraceRecord], take: Callable[[TraceRecord], None]) -> None:
        skipped = 0
        for record in records:
            try:
                take(record)
            # Whoever wrote the file chose its shape.
            except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
                skipped += 1
        for node in self.open.values():
            node.add(_line("no result", style="yellow"))
        if skipped:
            self.root.add(_line(f"lines cut off or unreadable: {skipped}", style="yellow"))

    def call(self, turn: Tree, call_id: str, name: str, arguments: str) -> None:
        self.calls[call_id] = self.open[call_id] = turn.add(_line(name, arguments, style="cyan"))

    def answered(self, call_id: str) -> Tree:
        return self.open.pop(call_id, None) or self.root.add(_line("unknown call", call_id))


class _FumehoodDrawing(_Drawing):
    """Shows the run's own count, and adds nothing up."""

    name, stop, totals = "", "unfinished", ""
    before: tuple[Any, ...] = (0, 0, 0)

    def draw(self, records: list[TraceRecord]) -> Tree:
        self.fill(records, self.take)
        self.root.label = _line(self.name, self.stop, self.totals, style="bold")
        return self.root

    def take(self, it: TraceRecord) -> None:
        spent, node = it["spent"], self.root
        now = (sum(spent["tokens"].values()), spent["cost"], spent["seconds"])
        step: list[Any] = [a and a - (b or 0) for a, b in zip(now, self.before, strict=True)]
        self.before, self.totals = now, f"{spent['steps']} turns · {_amounts(*now)}"
        match it["type"]:
            case "start":
                self.name = it["agent"].get("model", {}).get("name") or it["agent"]["command"][0]
            case "prompt" | "notice":
                self.stop = "unfinished"
                node.add(_line(it["type"], it["text"]))
            case "failure":
                node.add(_line("request failed", it["error"], style="yellow"))
            case "reply":
                ending = it.get("ending", "cut_off" if it["cut_off"] else "complete")
                note = None if ending == "complete" else str(ending).replace("_", " ")
                node = node.add(_line(f"turn {spent['steps']}", _amounts(*step), note, it["text"]))
                for call in it["calls"]:
                    self.call(node, call["id"], call["name"], call["arguments"])
            case "output":
                text = it["text"].removeprefix("<tool_output>").partition("</tool_output>")[0]
                node = self.answered(it["id"])
                node.add(_line(it["status"], f"{it['seconds']:.2f} s", text))
            case "program":
                inner = parse(it["stdout"])
                node = node.add(_line("program", it["status"], it["stderr"]))
                if any(record.get("type") in _CLAUDE for record in inner):
                    node.children.append(_ClaudeCodeDrawing().draw(inner))
            case "end":
                self.stop, claim = it["stop"], "claims success" if it["claims_success"] else None
                node.add(_line(it["stop"], claim, it["fault"], it["answer"], style="bold"))
        for denial in it["denials"] if it["type"] in ("output", "program") else ():
            what = (denial["action"], denial["target"], denial["rule"], f"event {denial['id']}")
            node.add(_line("denied", *what, style="red"))


class _ClaudeCodeDrawing(_Drawing):
    name, stop, totals = "Claude Code", "unfinished", ""

    def draw(self, records: list[TraceRecord]) -> Tree:
        self.turns: dict[str, Tree] = {}
        self.tokens: dict[str, int] = {}
        self.fill(records, self.take)
        counted = f"{len(self.turns)} turns · {sum(self.tokens.values()):,} tokens"
        self.root.label = _line(self.name, self.stop, self.totals or counted, style="bold")
        return self.root

    def take(self, it: TraceRecord) -> None:
        if it["type"] == "system" and it.get("subtype") == "init":
            self.name = it.get("model", self.name)
        elif it["type"] == "assistant":
            self.reply(it["message"], self.calls.get(it.get("parent_tool_use_id", ""), self.root))
        elif it["type"] == "user" and isinstance(content := it["message"]["content"], list):
            for block in (block for block in content if block["type"] == "tool_result"):
                if isinstance(text := block.get("content"), list):
                    text = " ".join(part.get("text", "") for part in text)
                status = "failed" if block.get("is_error") else "ok"
                self.answered(block["tool_use_id"]).add(_line(status, text))
        elif it["type"] == "result":
            # The result's usage repeats that of the messages. It alone has the final output count.
            tokens = max(sum(self.tokens.values()), _tokens(it))
            amounts = _amounts(tokens, it.get("total_cost_usd"), it["duration_ms"] / 1000)
            self.stop = "error" if it.get("is_error") else it["subtype"]
            self.totals = f"{it['num_turns']} turns · {amounts}"
            self.root.add(_line(it["subtype"], it.get("result"), style="bold"))

    def reply(self, message: TraceRecord, parent: Tree) -> None:
        # Each block of a message comes on a line of its own, with the message's usage so far.
        key = message["id"]
        self.tokens[key] = max(self.tokens.get(key, 0), _tokens(message))
        turn = self.turns[key] = self.turns.get(key) or parent.add("")
        turn.label = _line(f"turn {[*self.turns].index(key) + 1}", f"{self.tokens[key]:,} tokens")
        for block in message["content"]:
            if block["type"] == "text":
                turn.add(_line(block["text"]))
            elif block["type"] == "tool_use" and block["id"] not in self.calls:
                self.call(turn, block["id"], block["name"], json.dumps(block["input"]))


def _tokens(holder: TraceRecord) -> int:
    kinds = ("input", "output", "cache_read_input", "cache_creation_input")
    return sum(int((holder.get("usage") or {}).get(f"{kind}_tokens") or 0) for kind in kinds)
