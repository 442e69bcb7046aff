//! Starts to trace every thread of a process, without the risk of waiting for ever.
//!
//! `PTRACE_SEIZE` waits while another thread of the process is in `exec`. That `exec` waits until
//! the other threads have been reaped, which for a traced thread is its tracer's job. So a second
//! thread reaps them meanwhile. If a debugger in the sandbox fails to reap its own, that thread
//! kills the process, since the supervisor must get back to enforcing timeouts.
//!
//! That `exec` would also wait for a thread that stops as it exits. So only the first thread, whose
//! exit is the process's, is given that stop here, and it is seized last.

use std::collections::HashSet;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::thread;
use std::time::{Duration, Instant};

use fumehood_sys::process::{has_ended, reap};
use fumehood_sys::ptrace::{self, Request};
use fumehood_sys::signal::kill;
use rustix::process::Pid;

use crate::process::procfs;

const REAP_INTERVAL: Duration = Duration::from_millis(5);
/// For one thread.
const TIMEOUT: Duration = Duration::from_secs(5);
/// A thread may start another before it is seized, so the list is read again.
const MAX_PASSES: usize = 100;

/// Returns the threads that were seized and those that were reaped. One that a debugger traces
/// cannot be seized, and goes without.
pub fn all_threads(process: u32, is_wanted: impl Fn(u32) -> bool) -> (Vec<u32>, Vec<u32>) {
    let seize = |thread: &u32| {
        let request = if *thread == process { Request::SeizeUntilExit } else { Request::Seize };
        is_wanted(*thread) && ptrace::request(*thread, request).is_ok()
    };
    let mut threads = Vec::from_iter(procfs::thread_ids(process));
    // The only thread waits for the broker's answer, and so is in no `exec`.
    if threads.len() == 1 {
        threads.retain(seize);
        return (threads, Vec::new());
    }
    let ((progress, watched), mut seized) = (channel(), Vec::new());
    let Ok(reaper) = thread::Builder::new().spawn(move || reap_threads(process, watched)) else {
        return Default::default();
    };
    let mut tried = HashSet::from([process]);
    let mut seize_others = |seized: &mut Vec<u32>| {
        for _ in 0..MAX_PASSES {
            let count = seized.len();
            let new = Vec::from_iter(procfs::thread_ids(process).filter(|it| tried.insert(*it)));
            seized.extend(new.into_iter().filter(seize).inspect(|_| _ = progress.send(())));
            if seized.len() == count {
                break;
            }
        }
    };
    seize_others(&mut seized);
    seized.extend(Some(process).filter(seize));
    seize_others(&mut seized);
    drop(progress);
    (seized, reaper.join().unwrap_or_default())
}

fn reap_threads(process: u32, progress: Receiver<()>) -> Vec<u32> {
    let (mut reaped, mut since) = (Vec::new(), Instant::now());
    loop {
        match progress.recv_timeout(REAP_INTERVAL) {
            Ok(()) => since = Instant::now(),
            Err(RecvTimeoutError::Disconnected) => return reaped,
            Err(RecvTimeoutError::Timeout) => {
                let others = procfs::thread_ids(process).filter(|thread| *thread != process);
                reaped.extend(others.filter(|thread| {
                    Pid::from_raw(*thread as i32)
                        .is_some_and(|it| has_ended(it) && reap(it).is_ok())
                }));
                if since.elapsed() > TIMEOUT {
                    let _ = kill(process as i32, libc::SIGKILL);
                }
            }
        }
    }
}
