//! Turns one attempt into an event, allowed or denied. `plan/verdict.rs` decides about paths.

use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use fumehood_guard::walk::{Walked, walk};
use fumehood_protocol::seccomp::{Intent, SET_ID_RULE, Syscall, WhenNested, X32_BIT};
use fumehood_protocol::{Denial, RESOLVER, Subject};

use super::{Action, Audit, Basis, Event, MAX_REMEMBERED};
use crate::plan::Verdict;
use crate::quote::quote;
use crate::reason::Reason;

const NO_NETWORK: &str = "the sandbox has no network";

impl Audit {
    /// `call` is the table's entry for the syscall `number`. `None` if there is nothing to record.
    pub(super) fn judge_attempt(
        &self,
        number: u32,
        call: Option<&Syscall>,
        subject: Subject,
    ) -> Option<Event> {
        let is = |name| call.is_some_and(|call| call.name == name);
        let enforced = |event| Event { basis: Basis::Enforced, ..event };
        let refused = |target: &str, reason, rule| {
            enforced(Event::new(Action::Syscall, target, Verdict::new(reason, rule)))
        };
        Some(match subject {
            Subject::Foreign => {
                let target = format!("syscall {} of a 32-bit ABI", number & !X32_BIT);
                refused(&target, Reason::Seccomp, "seccomp: 32-bit syscalls")
            }
            Subject::Refused(_, true) if is("io_uring_setup") => {
                let rule = "seccomp: io_uring, which Node does without";
                refused(call?.name, Reason::SeccompProbe, rule)
            }
            Subject::Refused(..) if is("openat2") => {
                let rule = "seccomp: an openat2 that the broker cannot make";
                refused(call?.name, Reason::Seccomp, rule)
            }
            Subject::Refused(..) if is("memfd_create") => {
                let rule = "seccomp: files in memory, which exec.allow could not cover";
                refused(call?.name, Reason::Seccomp, rule)
            }
            // Programs that confine themselves, such as xz, ask for Landlock at every start.
            Subject::Refused(..) if call?.name.starts_with("landlock") => {
                let rule = "seccomp: Landlock, which would not bind the broker";
                refused(call?.name, Reason::SeccompProbe, rule)
            }
            // libseccomp tries each flag without a filter, to learn what the kernel offers.
            Subject::Refused(args @ [_, _, 0, ..], _) if is("seccomp") => {
                refused(call?.name, Reason::SeccompProbe, call?.refusal(&args)?.rule?)
            }
            Subject::Refused(args, _) => {
                let (name, refusal) = (call?.name, call?.refusal(&args)?);
                let rule = refusal.rule.unwrap_or("seccomp");
                match (refusal.when_nested, self.plan.nesting) {
                    (WhenNested::Missing, true) => refused(name, Reason::SeccompProbe, rule),
                    (WhenNested::Allowed, true) => {
                        let rule = "seccomp: a filesystem other than tmpfs, proc, devpts or mqueue";
                        refused(name, Reason::Seccomp, rule)
                    }
                    (WhenNested::Allowed, false) => {
                        let mut event = refused(name, Reason::Seccomp, rule);
                        event.verdict.advice = "allow it with --nesting".into();
                        event
                    }
                    _ => refused(name, Reason::Seccomp, rule),
                }
            }
            Subject::SetId => refused(call?.name, Reason::Seccomp, SET_ID_RULE),
            Subject::RootShutOut(path) => {
                let rule = "root cannot search or run what only another user may";
                let advice = format!("allow it with: setfacl -m u:root:x {}", quote(&path));
                Event::new(
                    Action::Read,
                    path,
                    Verdict::new(Reason::Immutable, rule).with_advice(advice),
                )
            }
            Subject::UnmappedId(id) => {
                let rule = format!("the id {id} is not among your subordinate ids");
                let advice = "install newuidmap (the package uidmap), give yourself a large enough \
                              range in /etc/subuid and /etc/subgid, and restart the daemon";
                let verdict = Verdict::new(Reason::Immutable, rule).with_advice(advice.into());
                enforced(Event::new(Action::Syscall, call?.name, verdict))
            }
            Subject::Denied(intent, path, denial) => enforced(Event::new(
                action(intent),
                path,
                self.current_plan().verdict_of(&denial, intent),
            )),
            Subject::Program(device, inode) => {
                Event::canary(Action::Exec, self.canaries.program((device, inode))?)
            }
            Subject::Unreadable(intent) => {
                let rule = "unknown: the process hides its memory";
                Event::new(action(intent), "?", Verdict::new(Reason::UnknownTarget, rule))
            }
            Subject::Path(intent, at) if is("bind") => self.bound(self.judge(intent, at.into())?),
            Subject::Path(intent, at) => self.judge(intent, at.into())?,
            Subject::Ip(Intent::Connect, address) => judge_ip(address, is("connect")),
            Subject::Ip(..) => return None,
            Subject::Lookup(name) => {
                let advice = format!("allow it with --net {}", quote(&name));
                let verdict = Verdict::new(Reason::NoNetworkRule, NO_NETWORK).with_advice(advice);
                enforced(Event::new(Action::Resolve, name, verdict))
            }
            Subject::Abstract(intent, name) => self.judge_abstract(intent, name)?,
        })
    }

    /// The event that an attempt would give, for `why`. `denial` is the guard's answer about it.
    pub fn dry_run(&self, intent: Intent, path: &Path, denial: Option<Denial>) -> Option<Event> {
        let event = self.judge(intent, self.find(path))?;
        Some(Event {
            verdict: denial.map_or(event.verdict, |it| self.current_plan().verdict_of(&it, intent)),
            ..event
        })
    }

    pub(super) fn find(&self, path: &Path) -> Walked {
        walk(Some(self.root.as_fd()), path, true)
    }

    pub(super) fn judge(&self, intent: Intent, inside: Walked) -> Option<Event> {
        let is_own = intent == Intent::Connect
            && self.sockets.lock().unwrap().contains(inside.path.as_os_str());
        let verdict =
            if is_own { own_socket() } else { self.current_plan().judge(intent, &inside)? };
        Some(Event::new(action(intent), inside.path, verdict))
    }

    fn judge_abstract(&self, intent: Intent, name: OsString) -> Option<Event> {
        if intent == Intent::Create || self.sockets.lock().unwrap().contains(&name) {
            return Some(self.bound(Event::new(action(intent), name, own_socket())));
        }
        let listed = [b" ", name.as_bytes(), b"\n"].concat();
        memchr::memmem::find(&std::fs::read("/proc/net/unix").ok()?, &listed)?;
        let verdict = Verdict::new(Reason::HostAbstractSocket, "a socket of the host's");
        Some(Event::new(Action::Connect, name, verdict))
    }

    /// Remembers the socket that a `bind` has made.
    fn bound(&self, event: Event) -> Event {
        let mut sockets = self.sockets.lock().unwrap();
        if !event.verdict.is_denied() && sockets.len() < MAX_REMEMBERED {
            sockets.insert(event.target.clone());
        }
        event
    }
}

fn action(intent: Intent) -> Action {
    match intent {
        Intent::Inspect | Intent::Read => Action::Read,
        Intent::Exec => Action::Exec,
        Intent::Connect => Action::Connect,
        _ => Action::Write,
    }
}

fn own_socket() -> Verdict {
    Verdict::new(Reason::OwnSocket, "the sandbox's own socket")
}

/// Judges a `connect` or a `sendto` as if the sandbox had no network rules. If it has some, the
/// daemon drops the denials that they cover.
fn judge_ip(address: SocketAddr, is_connect: bool) -> Event {
    let is_lookup = address == SocketAddr::from((RESOLVER, 53));
    let reason = if is_lookup || is_connect { Reason::NoNetworkRule } else { Reason::NoNetwork };
    // No rule lets a datagram out.
    let first = if reason == Reason::NoNetwork { "send it over TCP, and " } else { "" };
    let denied = |host: &str| {
        Verdict::new(reason, NO_NETWORK).with_advice(format!("{first}allow it with --net {host}"))
    };
    let verdict = match address.ip() {
        _ if is_lookup => denied("NAME"),
        // The gateway resolves names to addresses in this range.
        IpAddr::V4(ip) if matches!(ip.octets(), [127, 128..=255, ..]) => denied("NAME"),
        ip if ip.is_loopback() || ip.is_unspecified() => {
            Verdict::new(Reason::OwnSocket, "private loopback")
        }
        _ => denied(&quote(address.to_string())),
    };
    let action = if is_lookup { Action::Resolve } else { Action::Connect };
    Event::new(action, address.to_string(), verdict)
}
