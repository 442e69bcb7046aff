//! Resolves a path for a caller whose root, mounts or `/proc` may not be the sandbox's: after a
//! `chroot`, or with nesting.
//!
//! A name then says nothing about where it leads. So this walk goes by descriptors alone, asks each
//! for its filesystem, and looks up the path in the sandbox only at the end.

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use fumehood_guard::files::{self, is};
use fumehood_guard::pathmap::{as_path, normalize};
use fumehood_guard::walk::MAX_LINKS;
use fumehood_protocol::seccomp::OPEN_CHANGES;
use memchr::memmem;
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, Stat, fstat, fstatfs, openat,
    openat2, readlinkat, statat,
};
use rustix::io::{self, Errno, fcntl_dupfd_cloexec};
use rustix::path::DecInt;

use super::caller::{Caller, with_caller_access};
use super::delegate::Delegate;
use super::resolver::{O_PATH, Resolved, Resolver, SCOPED, mount_of};

const PROC_ROOT_INODE: u64 = 1;

/// Where in a `/proc` something is.
#[derive(Clone, Copy, PartialEq)]
pub enum InProc {
    /// In the caller's own folder, reached through `self`.
    OwnProcess,
    /// Below `sys`, where a name leads to the setting of the namespace of whoever looks it up.
    Sysctl,
    Elsewhere,
}

struct Node {
    file: OwnedFd,
    stat: Stat,
    mount: u64,
    in_proc: Option<InProc>,
}

impl Node {
    fn new(file: OwnedFd) -> io::Result<Self> {
        let in_proc = (fstatfs(&file)?.f_type == PROC_SUPER_MAGIC).then_some(InProc::Elsewhere);
        Ok(Self { stat: fstat(&file)?, mount: mount_of(file.as_fd())?, in_proc, file })
    }

    fn duplicate(&self) -> io::Result<Self> {
        Ok(Self { file: fcntl_dupfd_cloexec(&self.file, 0)?, ..*self })
    }

    fn is(&self, other: &Self) -> bool {
        let identity = |it: &Self| (it.mount, it.stat.st_dev, it.stat.st_ino);
        identity(self) == identity(other)
    }
}

struct Walk<'a> {
    resolver: &'a Resolver,
    caller: &'a Caller,
    resolve: ResolveFlags,
    root: Node,
    here: Node,
    rest: Vec<u8>,
    links: Vec<PathBuf>,
}

/// As [`Resolver::find`], from the caller's `root`.
pub fn find(
    resolver: &Resolver,
    caller: &Caller,
    root: OwnedFd,
    (from, name, follow): (i32, &[u8], bool),
) -> io::Result<Resolved> {
    let resolve = caller.resolve.unwrap_or(ResolveFlags::empty());
    let root = Node::new(if resolve.intersects(SCOPED) { caller.descriptor(from)? } else { root })?;
    let mut here = match name.starts_with(b"/") {
        true if resolve.contains(ResolveFlags::BENEATH) => return Err(Errno::XDEV),
        true => root.duplicate()?,
        false => Node::new(caller.descriptor(from)?)?,
    };
    if here.in_proc.is_some() && resolver.path_of(here.file.as_fd())?.iter().any(|it| it == "sys") {
        here.in_proc = Some(InProc::Sysctl);
    }
    let mut walk = Walk { resolver, caller, resolve, root, here, rest: name.into(), links: vec![] };
    loop {
        match walk.step(follow) {
            Ok(None) => {}
            Ok(Some(found)) => return Ok(found),
            Err(errno @ (Errno::XDEV | Errno::LOOP)) if !resolve.is_empty() => return Err(errno),
            Err(errno) => {
                let path = normalize(&walk.path_of(&walk.here)?.join(as_path(&walk.rest)));
                return Ok(walk.found(path, Err(errno), None));
            }
        }
    }
}

impl Walk<'_> {
    /// Goes past at least one name, or ends the walk.
    fn step(&mut self, follow: bool) -> io::Result<Option<Resolved>> {
        self.rest.drain(..self.rest.iter().take_while(|byte| **byte == b'/').count());
        if self.rest.is_empty() {
            let (path, here) = (self.path_of(&self.here)?, self.here.duplicate());
            return Ok(Some(self.found(path, here, None)));
        }
        let end = self.rest.iter().rposition(|byte| *byte != b'/').map_or(0, |last| last + 1);
        if self.enter_folders(end) {
            return Ok(None);
        }
        let length = memchr::memchr(b'/', &self.rest).unwrap_or(end);
        let (name, is_last) = (self.rest[..length].to_vec(), length == end);
        let next = self.look_up(&name);
        let is_link = next.as_ref().is_ok_and(|it| is(&it.stat, FileType::Symlink));
        if is_link && (follow || !is_last) {
            return self.follow(&name).map(|()| None);
        }
        if !is_last || matches!(&name[..], b"." | b"..") {
            self.here = next?;
            self.rest.drain(..length);
            return Ok(None);
        }
        let next = match next {
            Err(Errno::XDEV) => return Err(Errno::XDEV),
            Ok(it) if self.rest.len() > end && !is(&it.stat, FileType::Directory) => {
                Err(Errno::NOTDIR)
            }
            next => next,
        };
        // The name of a mount point belongs to another file than the one that it shows.
        if let Some(mounted) = next.as_ref().ok().filter(|it| it.mount != self.here.mount) {
            let path = self.path_of(mounted)?;
            return Ok(Some(self.found(path, next, None)));
        }
        let path = self.path_of(&self.here)?.join(as_path(&name));
        let place = (self.here.duplicate()?.file, OsString::from_vec(self.rest.clone()));
        Ok(Some(self.found(path, next, Some(place))))
    }

    /// Enters all folders before the last name at once, if nothing in them needs a closer look.
    fn enter_folders(&mut self, end: usize) -> bool {
        let Some(length) = memchr::memrchr(b'/', &self.rest[..end]) else { return false };
        let names = &self.rest[..length];
        let has = |word: &str| memmem::find(names, word.as_bytes()).is_some();
        if self.here.in_proc.is_some() || has("..") || has("proc") {
            return false;
        }
        let (flags, resolve) = (O_PATH | OFlags::DIRECTORY, self.resolve & ResolveFlags::NO_XDEV);
        let resolve = resolve | ResolveFlags::NO_SYMLINKS;
        let folder = openat2(&self.here.file, as_path(names), flags, Mode::empty(), resolve);
        let Ok(folder) = folder.and_then(Node::new) else { return false };
        self.here = folder;
        self.rest.drain(..length);
        true
    }

    /// Does not follow a symlink.
    fn look_up(&self, name: &[u8]) -> io::Result<Node> {
        let stays = name == b".." && self.here.is(&self.root);
        if stays && self.resolve.contains(ResolveFlags::BENEATH) {
            return Err(Errno::XDEV);
        }
        let name = if stays { b"." } else { name };
        let file = self.open_here(name, O_PATH | OFlags::NOFOLLOW, InProc::Sysctl)?;
        let mut next = Node::new(file)?;
        let is_below = next.mount == self.here.mount && name != b"..";
        if next.mount != self.here.mount && self.resolve.contains(ResolveFlags::NO_XDEV) {
            return Err(Errno::XDEV);
        }
        next.in_proc = next.in_proc.map(|_| match self.here.in_proc {
            Some(InProc::Elsewhere) if name == b"sys" => InProc::Sysctl,
            Some(part) if is_below => part,
            _ => InProc::Elsewhere,
        });
        Ok(next)
    }

    /// In the `delegated` part of `/proc`, the caller's own namespaces and rights must decide.
    fn open_here(&self, name: &[u8], flags: OFlags, delegated: InProc) -> io::Result<OwnedFd> {
        let open = || openat(&self.here.file, as_path(name), flags, Mode::empty());
        match self.here.in_proc {
            Some(InProc::OwnProcess) => with_caller_access(open),
            Some(part) if part == delegated => {
                Delegate::new(self.caller)?.run(|_| open().map(Some))?.ok_or(Errno::IO)
            }
            _ => open(),
        }
    }

    fn follow(&mut self, name: &[u8]) -> io::Result<()> {
        if self.links.len() == MAX_LINKS || self.resolve.contains(ResolveFlags::NO_SYMLINKS) {
            return Err(Errno::LOOP);
        }
        let link = self.path_of(&self.here)?.join(as_path(name));
        let is_proc_root = self.here.in_proc.is_some() && self.here.stat.st_ino == PROC_ROOT_INODE;
        let mut target = Vec::new();
        if is_proc_root && matches!(name, b"self" | b"thread-self") {
            let (process, thread) = self.ids_here()?;
            let mut own = self.look_up(process.to_string().as_bytes())?;
            own.in_proc = own.in_proc.map(|it| match own.mount == self.here.mount {
                true => InProc::OwnProcess,
                false => it,
            });
            self.here = own;
            if name == b"thread-self" {
                target = format!("task/{thread}").into();
            }
        } else if self.here.in_proc.is_some() && !is_proc_root {
            // A magic link leads to an open file, whatever `readlink` shows.
            if self.resolve.contains(ResolveFlags::NO_MAGICLINKS) {
                return Err(Errno::LOOP);
            }
            if !self.resolve.is_empty() || self.here.in_proc == Some(InProc::Sysctl) {
                return Err(Errno::XDEV);
            }
            self.here = Node::new(self.open_here(name, O_PATH, InProc::Elsewhere)?)?;
        } else {
            target = readlinkat(&self.here.file, as_path(name), Vec::new())?.into_bytes();
        }
        if target.starts_with(b"/") {
            let crosses = self.resolve.contains(ResolveFlags::NO_XDEV);
            if self.resolve.contains(ResolveFlags::BENEATH)
                || crosses && self.root.mount != self.here.mount
            {
                return Err(Errno::XDEV);
            }
            self.here = self.root.duplicate()?;
        }
        self.rest.splice(..name.len(), target);
        self.links.push(link);
        Ok(())
    }

    /// The ids of the caller's process and thread in the `/proc` whose root the walk is in.
    fn ids_here(&self) -> io::Result<(u64, u64)> {
        let (status, proc) = (self.caller.status()?, &self.here.file);
        let ids = Vec::from_iter(status.numbers("NStgid", 10).zip(status.numbers("NSpid", 10)));
        if self.here.stat.st_dev == self.resolver.proc_device {
            return ids.first().copied().ok_or(Errno::SRCH);
        }
        // A `/proc` lists a process's ids from its own PID namespace inwards.
        let own = fstat(self.caller.follow("ns/pid", O_PATH)?)?.st_ino;
        let is_caller = |level: &usize| {
            let process = ids[*level].0;
            let namespace = statat(proc, format!("{process}/ns/pid"), AtFlags::empty());
            let listed = super::caller::Status::read(proc.as_fd(), &format!("{process}/status"));
            namespace.is_ok_and(|it| it.st_ino == own)
                && listed.is_ok_and(|it| {
                    it.numbers("NStgid", 10).eq(ids[*level..].iter().map(|it| it.0))
                })
        };
        let level = files::privileged(|| (1..ids.len()).rev().find(is_caller));
        level.map(|it| ids[it]).ok_or(Errno::NOENT)
    }

    fn path_of(&self, node: &Node) -> io::Result<PathBuf> {
        let seen = self.resolver.path_of(node.file.as_fd())?;
        match &self.resolver.nesting {
            Some(nesting) => nesting.locator.locate(node.file.as_fd(), seen),
            None => Ok(seen),
        }
    }

    fn found(
        &mut self,
        path: PathBuf,
        node: io::Result<Node>,
        place: Option<(OwnedFd, OsString)>,
    ) -> Resolved {
        let in_proc = node.as_ref().ok().and_then(|it| it.in_proc);
        let (file, links) = (node.map(|it| (it.file, it.stat)), std::mem::take(&mut self.links));
        Resolved { path, file, place, links, is_open: false, in_proc }
    }
}

/// Opens a file that this walk has found in a `/proc`. The broker is part of init, so it could open
/// more than the caller can.
pub fn open_in_proc(
    resolver: &Resolver,
    caller: &Caller,
    found: &Resolved,
    flags: OFlags,
) -> io::Result<OwnedFd> {
    let (file, writes) = (found.existing()?.0, flags.bits() & OPEN_CHANGES != 0);
    let open = |from: BorrowedFd| openat(from, DecInt::from_fd(file), flags, Mode::empty());
    let mut delegate = Delegate::new(caller)?;
    if let Some(nesting) = &resolver.nesting {
        nesting.procfs.check_open(found, writes)?;
        if writes && nesting.procfs.is_fixed(found) {
            return rustix::fs::open("/dev/null", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
        }
        if let Some((process, _)) = found.place().ok().filter(|it| writes && it.1 == "uid_map") {
            let users = || openat(process, "ns/user", OFlags::CLOEXEC, Mode::empty());
            delegate = delegate.for_mapping(with_caller_access(users)?.as_fd());
        }
    }
    match delegate.run(|descriptors| open(descriptors).map(Some)) {
        // Only the process itself may look at one that is undumpable.
        Err(Errno::ACCESS | Errno::PERM)
            if found.in_proc == Some(InProc::OwnProcess) && !writes =>
        {
            with_caller_access(|| open(resolver.link(file).0))
        }
        opened => opened?.ok_or(Errno::IO),
    }
}
