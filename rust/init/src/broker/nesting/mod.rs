//! Lets commands make namespaces and mounts of their own, in a sandbox whose policy has `nesting`.
//!
//! Landlock forbids every mount, so such a sandbox has no Landlock rules. Its walls hold because:
//!
//! - the kernel locks the mounts that a new user namespace inherits, with their flags;
//! - the broker makes every change to a file itself, and leaves none to the kernel;
//! - the guard judges a file by its path in the sandbox, wherever it is mounted (`locator.rs`);
//! - only filesystems that show nothing of the host can be mounted anew (`mount.rs`).

mod ids;
mod locator;
mod mount;
mod procfs;

use std::os::fd::AsFd;

use fumehood_protocol::NestingConfig;
use fumehood_protocol::seccomp::WhenNested;
use fumehood_sys::net;
use rustix::fs::{FileType, StatVfsMountFlags, statvfs};
use rustix::io::{self, Errno};
use rustix::process::{Resource, Rlimit, setrlimit};

pub use self::ids::{raise_capabilities, translate_owner};
pub use self::locator::Locator;
pub use self::procfs::ProcRules;
use super::caller::{Address, Caller};
use super::resolver::Resolved;
use super::{Answer, Shared};

pub struct Nesting {
    pub locator: Locator,
    pub procfs: ProcRules,
}

impl Nesting {
    pub fn new(config: &NestingConfig, private_device: u64) -> io::Result<Self> {
        // The kernel would write a core dump without asking the guard.
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
        Ok(Self { locator: Locator::new(private_device)?, procfs: ProcRules::new(config) })
    }

    /// A read-only mount does not keep a named pipe of the host's from being written.
    pub fn check_write(&self, found: &Resolved) -> io::Result<()> {
        let is_read_only = found.is(FileType::Fifo)
            && !self.locator.is_nested(&found.path)
            && statvfs(&found.path)?.f_flag.contains(StatVfsMountFlags::RDONLY);
        if is_read_only { Err(Errno::ACCESS) } else { Ok(()) }
    }
}

/// Answers a syscall that seccomp's table refuses. `None` lets the refusal stand.
pub fn lift_refusal(
    shared: &Shared,
    name: &str,
    when: WhenNested,
    caller: &Caller,
) -> Option<io::Result<Answer>> {
    let nesting = shared.resolver.nesting.as_ref()?;
    let has_own_pids = || caller.status().is_ok_and(|it| it.numbers("NSpid", 10).count() > 1);
    match when {
        WhenNested::Allowed if name == "mount" => mount::handle(shared, nesting, caller),
        WhenNested::Allowed => Some(Ok(Answer::Continue)),
        WhenNested::InPidNamespace => has_own_pids().then_some(Ok(Answer::Continue)),
        WhenNested::Missing | WhenNested::Refused => None,
    }
}

/// Binds a socket to an address that is no path. The kernel could find a path in its place.
pub fn bind_without_path(caller: &Caller) -> io::Result<Answer> {
    let address = caller.socket_address(caller.args[1], caller.args[2] as u32)?;
    if let Some(Address::Path(_)) = Address::parse(&address) {
        return Err(Errno::INVAL);
    }
    let socket = caller.duplicate(caller.args[0] as i32)?;
    net::bind(socket.as_fd(), &address).map(|()| Answer::Done)
}
