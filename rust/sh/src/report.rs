//! Fumehood's own messages on standard error.
//!
//! Denials are printed exactly as `fumehood run` prints them (`python/fumehood/cli/results.py`).
//! The rule and the advice come from the daemon, and are not reworded.

use std::io::Write;

use crate::wire::{self, Action, Basis, Ended, Event};

const MAX_DENIALS: usize = 10;

pub fn say(text: &str) {
    let line = format!("fumehood: {}\n", escape(text.as_bytes()));
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Says why a command failed. After a success, names only denied writes, and what the guard hid.
pub fn explain(result: &wire::Result, has_failed: bool) {
    let wire::Result { limit, advice, .. } = result;
    let seconds = result.usage.map_or(0.0, |usage| usage.wall_seconds);
    match result.ended() {
        Ended::Timeout => say(&format!("timed out after {seconds:.1} s; {advice}")),
        Ended::Cancelled => say("the command was cancelled, or its sandbox was closed"),
        _ if limit.is_empty() => {}
        _ => say(&format!("the command reached limits.{limit}; {advice}")),
    }
    if result.events_delayed {
        say("the command's events wait in memory, since the audit store is full or locked");
    }

    let is_always_shown = |it: &Event| {
        it.action() == Action::Write || (it.action(), it.basis()) == (Action::Read, Basis::Enforced)
    };
    // Denials that the same advice would cure share a line: the first, and how many others.
    let mut groups: Vec<(&Event, usize)> = Vec::new();
    for denial in result.denials.iter().filter(|it| has_failed || is_always_shown(it)) {
        let key = (denial.action, &denial.rule, &denial.advice);
        match groups.iter_mut().find(|(it, _)| (it.action, &it.rule, &it.advice) == key) {
            Some((_, others)) if !denial.advice.is_empty() => *others += 1,
            _ => groups.push((denial, 0)),
        }
    }
    // The last ones are nearest to the failure.
    let (earlier, last) = groups.split_at(groups.len().saturating_sub(MAX_DENIALS));
    if !earlier.is_empty() {
        say("earlier denials are not shown; `fumehood audit list --decision denied` has them");
    }
    for (denial, others) in last {
        match others {
            0 => say(&describe(denial)),
            _ => say(&format!("{} (and {others} more like it)", describe(denial))),
        }
    }
}

/// The same line as Python's `str(Event)`.
fn describe(denial: &Event) -> String {
    let phrase = match denial.action() {
        Action::Read => "read of",
        Action::Write => "write of",
        Action::Exec => "exec of",
        Action::Connect => "connection to",
        Action::Resolve => "name look-up at",
        Action::Request => "request",
        Action::Syscall => "syscall",
        Action::Grant | Action::Unspecified => "use of",
    };
    let Event { target, rule, advice, .. } = denial;
    let separator = if advice.is_empty() { "" } else { "; " };
    format!("denied {phrase} {} ({rule}){separator}{advice}", escape(target))
}

/// Escapes what a terminal would obey or hide, in Python's notation. Names come from the sandbox.
fn escape(bytes: &[u8]) -> String {
    // Rust escapes the same characters as Python, but also a combining mark that comes first.
    let is_printable = |letter: char| format!(" {letter}").escape_debug().count() == 2;
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text.extend(chunk.valid().chars().map(|letter| match u32::from(letter) {
            code if (0x20..0x7f).contains(&code) || is_printable(letter) => letter.to_string(),
            _ if "\t\n\r".contains(letter) => letter.escape_debug().to_string(),
            code @ ..0x100 => format!("\\x{code:02x}"),
            code @ 0x100..0x10000 => format!("\\u{code:04x}"),
            code => format!("\\U{code:08x}"),
        }));
        text.extend(chunk.invalid().iter().map(|byte| format!("\\udc{byte:02x}")));
    }
    text
}
