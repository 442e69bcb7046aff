//! Whether a sandbox may make, remove, alter or move something.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use fumehood_protocol::seccomp::Intent;
use fumehood_protocol::{Denial, GuardReason};
use rustix::fs::{CWD, FileType, ResolveFlags};
use rustix::io;

use crate::classify::{Class, Protection, refusal};
use crate::git::config::MAX_CONFIG;
use crate::git::contents::{check_config, holds_credentials};
use crate::git::layout::{GitFile, MARKERS, is_named};
use crate::pathmap::{bytes, within};
use crate::provenance::Content;
use crate::{Guard, View, files, records, walk};

/// `git init` makes a symlink to this name, to learn whether the filesystem has them.
const GIT_PROBE: &str = "testing";

/// Something to be made at a name, other than content that the guard gets to see.
#[derive(Clone, Copy)]
pub enum NewEntry<'a> {
    Folder,
    Symlink(&'a Path),
    /// A file that the sandbox can go on writing, a pipe or a socket.
    Other,
}

impl Guard {
    /// Records the host's tracked folders and commits, before a sandbox changes the repository.
    pub fn before_change(&mut self, path: &Path) -> io::Result<()> {
        let path = &*self.mounts.judged(path);
        self.note_secret_blobs(path)?;
        let own = self.own_repository();
        if let Some(it) =
            own.as_ref().filter(|it| within(path, &it.common.path) || within(&it.common.path, path))
        {
            self.read_tracked().and_then(|()| self.note_tips(it))?;
        }
        // Nothing in a repository that a sandbox brings here is the host's.
        let is_marker = || own.is_none() && MARKERS.iter().any(|name| is_named(path, name));
        if path.parent() == self.workspace.as_deref() && (is_named(path, ".git") || is_marker()) {
            self.records.mark(&self.record_of_workspace("made"))?;
        }
        Ok(())
    }

    /// To be called before a symlink, or a folder that may hold one, comes to be at `path`.
    pub fn before_symlink(&mut self, path: &Path) -> io::Result<()> {
        let path = &*self.mounts.judged(path);
        let Some((top, ())) = self.writable.above(path).next() else { return Ok(()) };
        self.records.mark(&records::symlinks_in(&self.mounts.on_host(top)))
    }

    /// The guard's answer to a plain read, write or exec. Symlinks in `path` are followed.
    pub fn dry_run(&mut self, intent: Intent, path: &Path) -> Option<Denial> {
        self.clear_cache();
        let (path, links) = walk::follow(path);
        let kind = files::kind(&path);
        let is_folder = kind == Some(FileType::Directory);
        let is_absent = rustix::fs::stat(&path).err() == Some(io::Errno::NOENT);
        match intent {
            _ if is_absent && !(intent == Intent::WriteOrCreate && self.is_writable(&path)) => None,
            Intent::Read if kind == Some(FileType::RegularFile) => {
                let file = files::locate(CWD, &path, ResolveFlags::NO_SYMLINKS).ok()?;
                match self.view(&path, Some(file.as_fd()), &links) {
                    View::Refused(denial) => Some(denial),
                    View::Copy(_, denial) => denial,
                    View::Real | View::Missing => None,
                }
            }
            Intent::Read | Intent::Exec | Intent::Connect => self.read_denial(&path, is_folder),
            _ => self
                .classify(&path, is_folder)
                .filter(|it| match it.class {
                    Class::Secret => self.is_hidden(&path),
                    Class::Git(file) => file == GitFile::Config && kind.is_some(),
                    _ => true,
                })
                .map(|guarded| guarded.denial()),
        }
    }

    pub fn may_create(&mut self, path: &Path, new: NewEntry) -> Result<(), Denial> {
        let path = &*self.mounts.judged(path);
        let (guarded, folder) =
            (self.classify(path, matches!(new, NewEntry::Folder)), path.parent());
        let folder = folder.unwrap_or(path);
        let refused = match (guarded, new) {
            (None, NewEntry::Folder) if is_named(path, ".git") && self.is_writable(path) => (!self
                .may_attach(folder, path))
            .then(|| Protection::new(Class::Fixed, GuardReason::Git, path)),
            (None, NewEntry::Folder | NewEntry::Other) => None,
            (Some(guarded), NewEntry::Folder | NewEntry::Other) => Some(guarded),
            (guarded, NewEntry::Symlink(target)) => {
                let end = walk::follow(&folder.join(target)).0;
                let guarded = guarded.filter(|it| match it.class {
                    // The host would write its secret into a file that sandboxes can read.
                    Class::Secret => self.secret_by_name(&end).is_none() && self.is_writable(&end),
                    _ => true,
                });
                let is_gits = self.is_inside_repository(path) && target != Path::new(GIT_PROBE)
                    || !self.pointers_through(path).is_empty();
                let is_gits = is_gits
                    && self.is_writable(path)
                    && self.overriding_grant(path, path) != Some(true);
                let guarded = is_gits
                    .then(|| Protection::new(Class::Fixed, GuardReason::Git, path))
                    .or(guarded);
                guarded.or_else(|| self.leads_to_guarded(path)).filter(|it| {
                    it.class != Class::Protected
                        || !self.is_vouched(path, Some(&Content::symlink(target)))
                })
            }
        };
        refused.map_or(Ok(()), |guarded| Err(guarded.denial()))
    }

    pub fn may_remove(&mut self, path: &Path, is_folder: bool) -> Result<(), Denial> {
        let Some(guarded) = self.classify(path, is_folder) else { return Ok(()) };
        let is_free = match guarded.class {
            Class::Fixed | Class::Protected => false,
            Class::Secret => !self.is_hidden(path),
            Class::Git(GitFile::Config) => !self.is_users_config(path),
            Class::Git(GitFile::CommonDir) => !path.parent().is_some_and(|it| self.is_own(it)),
            Class::Hook | Class::Git(_) | Class::GitLock => true,
        };
        if is_free { Ok(()) } else { Err(guarded.denial()) }
    }

    /// For a change of mode, times, owner or attributes. `mode` has the bits that it may change.
    pub fn may_set_attr(&mut self, path: &Path, is_folder: bool, mode: u32) -> Result<(), Denial> {
        // The guard's capabilities do not reach a folder of another group.
        if is_folder
            && mode & 0o500 != 0
            && self.is_own(&self.mounts.judged(path))
            && self.overriding_grant(path, path) != Some(true)
        {
            return Err(refusal(GuardReason::Git, path));
        }
        let Some(guarded) = self.classify(path, is_folder) else { return Ok(()) };
        let is_free = match guarded.class {
            // Git touches a pack in place of writing an object that it holds.
            Class::Fixed if mode == 0 && self.object_protection(path).is_some() => {
                !self.is_in_overlay(path)
            }
            Class::Fixed | Class::Protected | Class::Hook => false,
            Class::Secret => !self.is_hidden(path),
            // Git tries the exec bit on its config, to learn whether the filesystem keeps it.
            Class::Git(GitFile::Config) => mode & !0o111 == 0 || !self.is_users_config(path),
            Class::Git(_) | Class::GitLock => true,
        };
        if is_free { Ok(()) } else { Err(guarded.denial()) }
    }

    /// Whether a folder may be renamed, with all that it holds. If that `copies` it, as in an
    /// overlay, it must hold no secret.
    ///
    /// Gives the files that come to have a secret's name. A command may have them open, so each
    /// must be published anew.
    pub fn may_move(
        &mut self,
        from: &Path,
        to: &Path,
        copies: bool,
    ) -> Result<Vec<PathBuf>, Denial> {
        let judged = [from, to].map(|it| self.mounts.judged(it));
        let is_pinned = |it: &Path| {
            self.pinned.get(it).or(self.pinned.below(it).next().map(|it| it.1)).is_some()
        };
        if is_pinned(from) || is_pinned(&judged[0]) {
            return Err(refusal(GuardReason::Pinned, from));
        }
        let [from, to] = [&*judged[0], &*judged[1]];
        self.may_remove(from, true).and_then(|()| self.may_create(to, NewEntry::Folder))?;
        // The name alone makes a repository of it.
        let is_clean = |guard: &mut Self| {
            guard.is_repository(from)
                || guard.inspect_repository(from).is_ok_and(|it| it.is_empty())
        };
        if is_named(to, ".git")
            && !(is_clean(self) && self.may_attach(to.parent().unwrap_or(to), from))
        {
            return Err(refusal(GuardReason::Git, to));
        }
        if let Some((path, rule)) =
            self.paths.below(from).find(|it| files::status(CWD, it.0).is_some())
        {
            return Err(refusal(rule.reason.clone(), path));
        }
        self.may_supply(from, to)?;
        let (mut folders, mut secrets) = (vec![(from.to_owned(), to.to_owned())], Vec::new());
        while let Some((old, new)) = folders.pop() {
            // What cannot be searched may hold anything.
            let entries =
                files::list(CWD, &old).map_err(|_| refusal(GuardReason::Autorun, &old))?;
            for (name, kind) in entries {
                let (old, new) = (old.join(&name), new.join(&name));
                if self.may_move_along(from, &old, &new, kind, copies)? {
                    secrets.push(new.clone());
                }
                if kind.is_file() && is_named(&old, ".git") {
                    self.may_move_pointer(&old, &new, from, to)?;
                }
                folders.extend(kind.is_dir().then_some((old, new)));
            }
        }
        Ok(secrets)
    }

    /// Returns whether the entry comes to be a secret.
    fn may_move_along(
        &mut self,
        top: &Path,
        old: &Path,
        new: &Path,
        kind: FileType,
        copies: bool,
    ) -> Result<bool, Denial> {
        let [before, after] = [old, new].map(|path| self.classify(path, kind.is_dir()));
        let class = |guarded: &Option<Protection>| guarded.as_ref().map(|it| it.class);
        if let Some(guarded) = &before {
            let is_pinned = guarded.class == Class::Git(GitFile::Config)
                && (self.is_users_config(old)
                    || self.parts_from_work_tree(old, top)
                    || self.would_run_elsewhere(old, new, top));
            let stays_guarded = match guarded.class {
                Class::Secret => class(&after) == class(&before) && !copies || !self.is_hidden(old),
                _ => guarded.owner.as_ref().is_some_and(|it| within(it, top)) && !is_pinned,
            };
            if !stays_guarded {
                return Err(guarded.denial());
            }
        }
        match files::link_target(CWD, old).filter(|_| kind == FileType::Symlink) {
            _ if after.is_some()
                && class(&after) == class(&before)
                && class(&after) != Some(Class::Protected) =>
            {
                Ok(false)
            }
            Some(target) => self.may_create(new, NewEntry::Symlink(&target)).map(|()| false),
            None if class(&after) == Some(Class::Secret) && kind.is_file() => Ok(true),
            None => after.map_or(Ok(false), |guarded| Err(guarded.denial())),
        }
    }

    /// Whether it is the config of the workspace's own repository, and holds what a sandbox could
    /// not write again.
    fn is_users_config(&mut self, path: &Path) -> bool {
        let text = || files::read(CWD, path, MAX_CONFIG).unwrap_or_else(|_| bytes(path).into());
        path.parent().is_some_and(|folder| self.is_own(folder))
            && (check_config(b"", &text(), &|_| false).is_err() || holds_credentials(&text()))
    }
}
