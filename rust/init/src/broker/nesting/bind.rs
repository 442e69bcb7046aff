//! Binds a command's sockets. None is left to the kernel, which could find a path in any address.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::symlink;
use std::path::Path;

use fumehood_guard::files::link_to;
use fumehood_sys::net;
use fumehood_sys::process::unshare_mounts;
use rustix::fs::Mode;
use rustix::io::{self, Errno};
use rustix::mount::{MountFlags, mount, mount_bind_recursive};
use rustix::net::{SocketAddrUnix, bind};
use rustix::process::{chdir, chroot, umask};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use crate::broker::Answer;
use crate::broker::caller::{Address, Caller};

/// Where the scratch root has `/proc`, whose links lead out of it.
const PROC: &str = ".host";

/// For an address that is no path.
pub fn without_path(caller: &Caller) -> io::Result<Answer> {
    let address = caller.socket_address(caller.args[1], caller.args[2] as u32)?;
    if let Some(Address::Path(_)) = Address::parse(&address) {
        return Err(Errno::INVAL);
    }
    let socket = caller.duplicate(caller.args[0] as i32)?;
    net::bind(socket.as_fd(), &address).map(|()| Answer::Done)
}

/// Makes the socket `name` in `folder`, by the path that the caller gave. `None` if that has no
/// plain folder in it, or has come to end in another name.
///
/// A socket keeps its path, and programs pass it on. The caller can change where the path leads in
/// its own mounts, so the call is made in a scratch root where it can lead only to `folder`.
pub fn by_path(
    socket: BorrowedFd,
    (folder, name): (BorrowedFd, &OsStr),
    path: &Path,
) -> Option<io::Result<()>> {
    let parent = path.parent().filter(|it| it.file_name().is_some())?;
    (path.file_name() == Some(name) && path.iter().all(|it| it != ".." && it != PROC))
        .then_some(())?;
    let in_thread = || -> std::io::Result<()> {
        let before = capabilities(None)?;
        let effective = before.effective | CapabilitySet::SYS_ADMIN | CapabilitySet::SYS_CHROOT;
        set_capabilities(None, CapabilitySets { effective, ..before })?;
        unshare_mounts()?;
        mount("scratch", "/dev", "tmpfs", MountFlags::empty(), None)?;
        // The caller's umask is for the socket, and may keep these folders from being searched.
        let mask = umask(Mode::empty());
        let proc = Path::new("/dev").join(PROC);
        fs::create_dir(&proc)?;
        mount_bind_recursive("/proc", &proc)?;
        chroot("/dev").and_then(|()| chdir("/"))?;
        set_capabilities(None, before)?;
        parent.parent().map_or(Ok(()), fs::create_dir_all)?;
        symlink(link_to(folder).replace("proc", PROC), Path::new("/").join(parent))?;
        umask(mask);
        Ok(bind(socket, &SocketAddrUnix::new(path)?)?)
    };
    let bound = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, in_thread)?;
        thread.join().unwrap_or(Err(Errno::IO.into()))
    });
    Some(bound.map_err(|it| Errno::from_io_error(&it).unwrap_or(Errno::IO)))
}
