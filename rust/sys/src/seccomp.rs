//! Installing a seccomp filter, and answering its notifications.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::Result;

use crate::checked;

/// Installs `program` on the calling thread, and returns its listener if one is wanted.
pub fn install(program: &[libc::sock_filter], listen: bool) -> Result<Option<OwnedFd>> {
    let flags = match listen {
        true => {
            libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
        }
        false => 0,
    };
    let header =
        libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    // SAFETY: `header` describes `program`, which the kernel only reads.
    let fd = checked(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &header)
    })?;
    // SAFETY: with NEW_LISTENER the result is a new descriptor that nothing else owns.
    Ok(listen.then(|| unsafe { OwnedFd::from_raw_fd(fd as i32) }))
}

/// One syscall, held until it is answered.
pub type Notification = libc::seccomp_notif;

pub struct Listener(OwnedFd);

impl Listener {
    pub fn new(fd: OwnedFd) -> Self {
        const SET_FLAGS: u32 = 0x4008_2104;
        const SYNC_WAKE_UP: usize = 1;
        // Hands the CPU straight from caller to listener and back. Linux before 6.6 refuses,
        // which costs only speed.
        // SAFETY: the argument is a value, not a pointer.
        unsafe { libc::ioctl(fd.as_raw_fd(), SET_FLAGS as _, SYNC_WAKE_UP) };
        Self(fd)
    }

    /// Waits for the next syscall. `ENOENT` means that its caller has gone.
    pub fn receive(&self) -> Result<Notification> {
        // SAFETY: plain data, for which all zeroes are valid; the kernel insists on them.
        let mut notification: Notification = unsafe { std::mem::zeroed() };
        // SAFETY: this command writes one `seccomp_notif`.
        checked(unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notification)
        })?;
        Ok(notification)
    }

    /// Whether the caller still waits, and so whether its process id still names it.
    pub fn is_waiting(&self, id: u64) -> bool {
        // SAFETY: this command reads one `u64`.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &id) == 0 }
    }

    /// Ends the syscall with a new descriptor of its caller's, for the same open file.
    /// Without a `number` it gets the lowest that is free.
    pub fn give(
        &self,
        id: u64,
        file: BorrowedFd,
        number: Option<u32>,
        close_on_exec: bool,
    ) -> Result<()> {
        self.add(id, file, number, close_on_exec, libc::SECCOMP_ADDFD_FLAG_SEND).map(drop)
    }

    /// The same, but the syscall goes on waiting. Returns the descriptor's number.
    pub fn place(&self, id: u64, file: BorrowedFd, number: Option<u32>) -> Result<u32> {
        self.add(id, file, number, true, 0)
    }

    fn add(
        &self,
        id: u64,
        file: BorrowedFd,
        number: Option<u32>,
        close_on_exec: bool,
        flags: libc::c_ulong,
    ) -> Result<u32> {
        let placing = number.map_or(0, |_| libc::SECCOMP_ADDFD_FLAG_SETFD);
        let request = libc::seccomp_notif_addfd {
            id,
            flags: (flags | placing) as u32,
            srcfd: file.as_raw_fd() as u32,
            newfd: number.unwrap_or(0),
            newfd_flags: if close_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: this command reads one `seccomp_notif_addfd`.
        checked(unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &request)
        })
        .map(|number| number as u32)
    }

    /// Ends the syscall with a number or an error. Without a result, the kernel goes on with it.
    pub fn answer(&self, id: u64, result: Option<Result<u64>>) -> Result<()> {
        let (val, error, flags) = match result {
            Some(Ok(number)) => (number as i64, 0, 0),
            Some(Err(errno)) => (0, -errno.raw_os_error(), 0),
            None => (0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        };
        let response = libc::seccomp_notif_resp { id, val, error, flags };
        // SAFETY: this command reads one `seccomp_notif_resp`.
        checked(unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &response)
        })
        .map(drop)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
