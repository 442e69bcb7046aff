//! Makes a command's `connect`, and each send that can carry an address, on kernels whose Landlock
//! does not govern unix sockets.
//!
//! The family of a descriptor proves nothing, since another thread can put a unix socket under the
//! same number. So these calls are made here for every family.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, RwLock};
use std::time::{Duration, Instant};

use fumehood_guard::files::{link_to, privileged, real_path};
use fumehood_guard::pathmap::PathMap;
use fumehood_sys::net::{self, Control};
use fumehood_sys::process::write_memory;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, OFlags, Stat, fcntl_getfl, fcntl_setfl, fstat};
use rustix::io::{self, Errno};
use rustix::net::sockopt::{Timeout, socket_domain, socket_timeout, socket_type};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{Pid, Signal, kill_process};

use super::caller::{Address, Caller, Status, with_caller_access};
use super::sendmsg::Message;
use super::waiter::Waiter;
use super::{Shared, credentials};

/// A stream is sent in parts of this size.
const MAX_PART: usize = 256 << 10;
const MAX_DATAGRAM: usize = 16 << 20;
const MAX_MESSAGES: u64 = 1024;

/// Which unix sockets a command may reach by path.
pub struct Reachable {
    /// For each mount, whether every socket in it is granted or private.
    mounts: RwLock<PathMap<bool>>,
    /// Those that commands have bound elsewhere. While each is open here, no other gets its inode.
    own: Mutex<Vec<(OwnedFd, Stat)>>,
}

impl Reachable {
    pub fn new(mounts: &[(OsString, bool)]) -> Self {
        Self { mounts: RwLock::new(mounts.iter().cloned().collect()), own: Mutex::default() }
    }

    pub fn replace(&self, mounts: &[(OsString, bool)]) {
        *self.mounts.write().unwrap() = mounts.iter().cloned().collect();
    }

    pub fn add_own(&self, socket: OwnedFd) -> io::Result<()> {
        let (stat, mut own) = (fstat(&socket)?, self.own.lock().unwrap());
        own.retain(|(file, _)| fstat(file).is_ok_and(|it| it.st_nlink > 0));
        own.push((socket, stat));
        Ok(())
    }

    pub fn forget_below(&self, top: &std::path::Path) {
        let is_below = |file: &OwnedFd| real_path(file).is_some_and(|it| it.starts_with(top));
        self.own.lock().unwrap().retain(|(file, _)| !is_below(file));
    }

    fn contains(&self, path: &std::path::Path, stat: &Stat) -> bool {
        let is_same = |it: &Stat| (it.st_dev, it.st_ino) == (stat.st_dev, stat.st_ino);
        self.mounts.read().unwrap().above(path).next().is_none_or(|(_, is_open)| *is_open)
            || self.own.lock().unwrap().iter().any(|(_, it)| is_same(it))
    }
}

/// One intercepted `connect`, `sendto`, `sendmsg` or `sendmmsg`.
pub struct SocketCall {
    name: &'static str,
    socket: OwnedFd,
    status: Status,
    is_unix: bool,
    is_stream: bool,
    flags: i32,
    /// How many messages have gone, and how many bytes of the next.
    sent: (u64, usize),
}

impl SocketCall {
    pub fn new(name: &'static str, caller: &Caller) -> io::Result<Self> {
        let socket = caller.duplicate(caller.args[0] as i32)?;
        let flags = match name {
            "connect" => 0,
            "sendmsg" => caller.args[2] as i32,
            _ => caller.args[3] as i32,
        };
        let is_unix = socket_domain(&socket)? == AddressFamily::UNIX;
        let is_stream = socket_type(&socket)? == SocketType::STREAM;
        let status = caller.status()?;
        Ok(Self { name, socket, status, is_unix, is_stream, flags, sent: (0, 0) })
    }

    /// The call's result, or `None` if it must wait or needs a thread of its own.
    pub fn try_now(&mut self, shared: &Shared, caller: &Caller) -> Option<io::Result<u64>> {
        if self.needs_callers_ids(shared) { None } else { self.attempt(shared, caller).ok() }
    }

    /// Blocks until the call ends. It needs a thread of its own.
    pub fn wait(mut self, shared: &Shared, mut waiter: Waiter) -> io::Result<u64> {
        if self.needs_callers_ids(shared) {
            credentials::adopt_effective_ids(&self.status)?;
        }
        let timeout = socket_timeout(&self.socket, Timeout::Send)?;
        let deadline = timeout.and_then(|it| Instant::now().checked_add(it));
        loop {
            let blocked = match self.attempt(shared, &waiter.caller) {
                Ok(result) => return result,
                Err(errno) => errno,
            };
            if deadline.is_some_and(|it| it < Instant::now()) {
                return self.progress().ok_or(blocked);
            }
            match waiter.next_pause() {
                Ok(pause) => self.pause(pause),
                Err(errno) => return self.progress().ok_or(errno),
            }
        }
    }

    /// A server learns the effective ids of whoever connects to it.
    fn needs_callers_ids(&self, shared: &Shared) -> bool {
        shared.has_users && self.is_unix && self.name == "connect"
    }

    fn pause(&self, pause: Duration) {
        // An unconnected unix socket polls as writable, however full the queue of its target is.
        if self.is_unix && (self.name == "connect" || !self.is_stream) {
            return std::thread::sleep(pause);
        }
        let pause = Timespec::try_from(pause).ok();
        let _ = poll(&mut [PollFd::new(&self.socket, PollFlags::OUT)], pause.as_ref());
    }

    /// The call's result, or why a blocking call cannot end yet.
    fn attempt(&mut self, shared: &Shared, caller: &Caller) -> io::Result<io::Result<u64>> {
        let errno = match self.name {
            "connect" => self.connect(shared, caller).err(),
            _ => self.send(shared, caller).err(),
        };
        let blocks = || {
            self.flags & libc::MSG_DONTWAIT == 0
                && fcntl_getfl(&self.socket).is_ok_and(|it| !it.contains(OFlags::NONBLOCK))
        };
        match errno {
            None => Ok(Ok(self.progress().unwrap_or(0))),
            Some(errno @ (Errno::AGAIN | Errno::INPROGRESS | Errno::ALREADY)) if blocks() => {
                Err(errno)
            }
            Some(errno) => Ok(self.progress().ok_or(errno).inspect_err(|it| self.signal(*it))),
        }
    }

    /// What the call returns if it ends now, unless nothing has been sent.
    fn progress(&self) -> Option<u64> {
        let (messages, bytes) = self.sent;
        let count = match self.name {
            "sendmmsg" => messages + u64::from(bytes > 0),
            _ => bytes as u64,
        };
        (count > 0).then_some(count)
    }

    fn signal(&self, errno: Errno) {
        if errno == Errno::PIPE && self.is_stream && self.flags & libc::MSG_NOSIGNAL == 0 {
            let process = Pid::from_raw(self.status.number("Tgid", 10) as i32);
            process.map(|it| privileged(|| kill_process(it, Signal::PIPE)));
        }
    }

    fn connect(&self, shared: &Shared, caller: &Caller) -> io::Result<()> {
        let address = caller.socket_address(caller.args[1], caller.args[2] as u32)?;
        let (address, _target) = self.pin(shared, caller, address)?;
        // `connect` has no flag for this, and a call that blocks could not be given up.
        let flags = fcntl_getfl(&self.socket)?;
        fcntl_setfl(&self.socket, flags | OFlags::NONBLOCK)?;
        let connected = net::connect(self.socket.as_fd(), &address);
        fcntl_setfl(&self.socket, flags).and(connected)
    }

    fn send(&mut self, shared: &Shared, caller: &Caller) -> io::Result<()> {
        // The kernel would go on reading this process's buffer. Programs copy after this error.
        if self.flags & libc::MSG_ZEROCOPY != 0 {
            return Err(Errno::NOBUFS);
        }
        let args = caller.args;
        match self.name {
            "sendto" => self.send_one(shared, caller, &Message::of_sendto(caller)?, None),
            "sendmsg" => self.send_one(shared, caller, &Message::read(caller, args[1])?, None),
            _ => (self.sent.0..MAX_MESSAGES.min((args[2] as u32).into())).try_for_each(|index| {
                let at = args[1].wrapping_add(index * size_of::<libc::mmsghdr>() as u64);
                let length_at = at.wrapping_add(size_of::<libc::msghdr>() as u64);
                self.send_one(shared, caller, &Message::read(caller, at)?, Some(length_at))?;
                self.sent = (index + 1, 0);
                Ok(())
            }),
        }
    }

    /// Sends what is left of a message. `length_at` is where the caller wants the count of bytes.
    fn send_one(
        &mut self,
        shared: &Shared,
        caller: &Caller,
        message: &Message,
        length_at: Option<u64>,
    ) -> io::Result<()> {
        if !self.is_stream && message.length() > MAX_DATAGRAM {
            return Err(Errno::MSGSIZE);
        }
        let (address, _target) = self.pin(shared, caller, message.address.clone())?;
        loop {
            let most = if self.is_stream { MAX_PART } else { MAX_DATAGRAM };
            let data = message.data(caller, self.sent.1, most)?;
            let (mut controls, _passed) =
                if self.sent.1 == 0 { message.controls(caller)? } else { Default::default() };
            controls.extend(self.is_unix.then(|| self.credentials(shared)));
            let flags = self.flags | libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
            let send = || net::send(self.socket.as_fd(), &address, &data, &controls, flags);
            self.sent.1 +=
                if self.is_unix { credentials::with_any_credentials(send) } else { send() }?;
            if let Some(at) = length_at {
                let length = (self.sent.1 as u32).to_ne_bytes();
                with_caller_access(|| write_memory(caller.thread, at, &length))?;
            }
            if !self.is_stream || self.sent.1 >= message.length() {
                return Ok(());
            }
        }
    }

    /// What the kernel would tell a receiver about the caller.
    fn credentials(&self, shared: &Shared) -> Control {
        let real = |key| self.status.numbers(key, 10).next().unwrap_or(u64::MAX) as u32;
        let (user, group) = match shared.has_users {
            true => (real("Uid"), real("Gid")),
            false => (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw()),
        };
        let data = [real("Tgid"), user, group].map(u32::to_ne_bytes).concat();
        Control { level: libc::SOL_SOCKET, kind: libc::SCM_CREDENTIALS, data }
    }

    /// Checks a unix address, and replaces it with a `/proc/self/fd` path to the checked socket.
    fn pin(
        &self,
        shared: &Shared,
        caller: &Caller,
        address: Vec<u8>,
    ) -> io::Result<(Vec<u8>, Option<OwnedFd>)> {
        let Some(Address::Path(name)) = Address::parse(&address).filter(|_| self.is_unix) else {
            return Ok((address, None));
        };
        let found = shared.resolver.find(caller, libc::AT_FDCWD, &name, true)?;
        let is_socket = found.is(FileType::Socket);
        let (target, stat) = found.file?;
        let pinned = [&address[..2], link_to(&target).as_bytes()].concat();
        if is_socket && !shared.reachable.contains(&found.path, &stat) {
            return Err(if is_abandoned(&pinned) { Errno::CONNREFUSED } else { Errno::ACCESS });
        }
        Ok((pinned, Some(target)))
    }
}

/// Servers remove a socket's file after `ECONNREFUSED`. This test reaches no listener's queue.
fn is_abandoned(address: &[u8]) -> bool {
    let probe = socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    probe.and_then(|it| net::connect(it.as_fd(), address)) == Err(Errno::CONNREFUSED)
}
