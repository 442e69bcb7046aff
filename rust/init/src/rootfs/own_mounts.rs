//! Knows the mounts whose files only the sandbox can reach: its private folders and, with an image,
//! its overlays. An overlay's layers lie in the daemon's state, which no other user can enter, and
//! a commit or a download copies neither set-id bits nor attributes.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use rustix::fs::{AtFlags, StatxFlags, statx};
use rustix::io;

/// Each is kept open, so that its numbers are never given to another mount.
static OWN: Mutex<Vec<(OwnedFd, Identity)>> = Mutex::new(Vec::new());

struct Identity {
    mount: u64,
    device: (u32, u32),
}

pub fn add(top: &OwnedFd) -> io::Result<()> {
    let top = io::fcntl_dupfd_cloexec(top, 0)?;
    let identity = identify(top.as_fd())?;
    OWN.lock().unwrap().push((top, identity));
    Ok(())
}

/// The private folders are many mounts of one device. An overlay is one mount, whose files may
/// show the devices of its layers.
pub fn contain(file: BorrowedFd) -> bool {
    identify(file).is_ok_and(|it| {
        OWN.lock().unwrap().iter().any(|(_, own)| own.mount == it.mount || own.device == it.device)
    })
}

fn identify(file: BorrowedFd) -> io::Result<Identity> {
    let it = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?;
    Ok(Identity { mount: it.stx_mnt_id, device: (it.stx_dev_major, it.stx_dev_minor) })
}
