//! Handles `mount`. Its flags are in a register, but the type of a new filesystem lies in memory.

use std::ffi::CString;

use fumehood_guard::pathmap::as_path;
use rustix::io::{self, Errno};
use rustix::mount::{MountFlags, mount};
use rustix::process::fchdir;

use super::Nesting;
use crate::broker::caller::Caller;
use crate::broker::delegate::Delegate;
use crate::broker::{Answer, Shared};

/// Any other is refused. Through an overlay the kernel would read and write the workspace without
/// the guard, and a cgroup filesystem would let a command raise its limits.
const TYPES: [&str; 5] = ["tmpfs", "ramfs", "proc", "devpts", "mqueue"];

/// With one of these, `mount` only copies, moves or changes a mount that exists.
const ON_EXISTING: u64 = libc::MS_BIND
    | libc::MS_REMOUNT
    | libc::MS_MOVE
    | libc::MS_SHARED
    | libc::MS_PRIVATE
    | libc::MS_SLAVE
    | libc::MS_UNBINDABLE;

/// `None` for a type of filesystem that is refused.
pub fn handle(shared: &Shared, nesting: &Nesting, caller: &Caller) -> Option<io::Result<Answer>> {
    let [source, target, kind, mut flags, options, _] = caller.args;
    // The kernel drops this mark of old programs, which overlaps the flags above.
    if flags & libc::MS_MGC_MSK == libc::MS_MGC_VAL {
        flags &= !libc::MS_MGC_MSK;
    }
    let text = |address| if address == 0 { Ok(Vec::new()) } else { caller.string(address) };
    if flags & ON_EXISTING != 0 {
        if flags & (libc::MS_BIND | libc::MS_REMOUNT) == libc::MS_BIND {
            note_source(shared, nesting, caller, libc::AT_FDCWD, source);
        }
        return Some(Ok(Answer::Continue));
    }
    let kind = text(kind).ok()?;
    let kind = TYPES.into_iter().find(|it| it.as_bytes() == kind)?;
    let mount_new = || {
        let (source, target) = (text(source)?, text(target)?);
        let (target, _) = shared.resolver.find(caller, libc::AT_FDCWD, &target, true)?.file?;
        let options = CString::new(text(options)?).map_err(|_| Errno::INVAL)?;
        let flags = MountFlags::from_bits_retain(flags as u32);
        let delegate = Delegate::new(caller)?;
        let delegate = if kind == "proc" { delegate.in_pid_namespace(caller)? } else { delegate };
        delegate.run(|_| {
            fchdir(&target)?;
            mount(as_path(&source), ".", kind, flags, &*options).map(|()| None)
        })
    };
    Some(mount_new().map(|_| Answer::Done))
}

/// Tells the locator what is about to be mounted elsewhere. If the caller swaps the path
/// meanwhile, the files of that mount are refused.
pub fn note_source(shared: &Shared, nesting: &Nesting, caller: &Caller, from: i32, address: u64) {
    let found = caller.string(address).and_then(|it| shared.resolver.find(caller, from, &it, true));
    found.into_iter().for_each(|it| nesting.locator.add_source(&it.path));
}
