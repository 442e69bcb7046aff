//! Reads the arguments of an `openat2`, so that it can be handled as an `openat`.
//!
//! Its flags lie in the caller's memory, where another thread can change them. So under the guard
//! it is never left to the kernel: the broker opens the file, whatever the flags are.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use fumehood_sys::net::{self, Control};
use fumehood_sys::seccomp::Listener;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::{self, Errno};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use super::caller::Caller;

/// The three numbers of `struct open_how`: flags, mode and resolve flags.
const HOW_SIZE: usize = 24;
const MAX_HOW_SIZE: usize = 4096;

/// Gives `caller` the arguments of the same `openat`, and its resolve flags.
pub fn as_openat(caller: &mut Caller) -> io::Result<()> {
    let size = caller.args[3] as usize;
    if !(HOW_SIZE..=MAX_HOW_SIZE).contains(&size) {
        return Err(if size < HOW_SIZE { Errno::INVAL } else { Errno::TOOBIG });
    }
    let how = caller.memory(caller.args[2], size)?;
    if how[HOW_SIZE..].iter().any(|byte| *byte != 0) {
        return Err(Errno::TOOBIG);
    }
    let numbers = how.as_chunks().0.first_chunk().ok_or(Errno::INVAL)?;
    let [flags, mode, resolve] = numbers.map(u64::from_ne_bytes);
    let narrow = |number| u32::try_from(number).map_err(|_| Errno::INVAL);
    // A flag that is newer than this code could change what the call means.
    let resolve = ResolveFlags::from_bits(resolve)
        .filter(|_| resolve < ResolveFlags::CACHED.bits() << 1)
        .ok_or(Errno::INVAL)?;
    let known = OFlags::from_bits_retain(narrow(flags)?);
    // The kernel checks the three before it looks at the path.
    match openat2(CWD, "", known, Mode::from_bits_retain(narrow(mode)?), resolve) {
        Err(Errno::NOENT) => {}
        checked => return Err(checked.err().unwrap_or(Errno::INVAL)),
    }
    (caller.args[2], caller.args[3]) = (flags, mode);
    caller.resolve = Some(resolve - ResolveFlags::CACHED);
    Ok(())
}

/// Gives the caller a socket in which `file` waits for the tracer. Returns the socket's number.
pub fn place_socket(
    listener: &Listener,
    id: u64,
    caller: &Caller,
    file: OwnedFd,
) -> io::Result<u32> {
    let (near, far) =
        socketpair(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let data = file.as_raw_fd().to_ne_bytes().into();
    let rights = Control { level: libc::SOL_SOCKET, kind: libc::SCM_RIGHTS, data };
    net::send(near.as_fd(), &[], &[0], &[rights], 0)?;
    // The file should get the lowest free number.
    let high =
        caller.free_high_descriptor().and_then(|it| listener.place(id, far.as_fd(), Some(it)));
    high.or_else(|_| listener.place(id, far.as_fd(), None))
}
