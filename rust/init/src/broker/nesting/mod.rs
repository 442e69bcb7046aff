//! Lets commands make namespaces and mounts of their own, in a sandbox whose policy has `nesting`.
//!
//! Landlock forbids every mount, so such a sandbox has no Landlock rules. Its walls hold because:
//!
//! - the kernel locks the mounts that a new user namespace inherits, with their flags;
//! - the broker makes every change to a file itself, and leaves none to the kernel;
//! - the guard judges a file by its path in the sandbox, wherever it is mounted (`locator.rs`);
//! - only filesystems that show nothing of the host can be mounted anew (`mount.rs`).

pub mod bind;
mod ids;
mod locator;
mod mount;
mod procfs;

use std::path::Path;

use fumehood_protocol::NestingConfig;
use fumehood_protocol::seccomp::WhenNested;
use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::io;
use rustix::process::{Resource, Rlimit, setrlimit};

pub use self::ids::{raise_capabilities, translate_owner};
pub use self::locator::Locator;
pub use self::procfs::ProcRules;
use super::caller::Caller;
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
}

/// Whether the sandbox itself lets `path` be changed, so that only a command's mount can refuse it.
pub fn is_writable_outside(path: &Path) -> bool {
    let mount = path.ancestors().find_map(|it| statvfs(it).ok());
    mount.is_some_and(|it| !it.f_flag.contains(StatVfsMountFlags::RDONLY))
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
        WhenNested::Allowed if name.starts_with("open_tree") => {
            mount::note_source(shared, nesting, caller, caller.args[0] as i32, caller.args[1]);
            Some(Ok(Answer::Continue))
        }
        WhenNested::Allowed => Some(Ok(Answer::Continue)),
        WhenNested::InPidNamespace => has_own_pids().then_some(Ok(Answer::Continue)),
        WhenNested::Missing | WhenNested::Refused => None,
    }
}
