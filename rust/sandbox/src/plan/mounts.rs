//! `files.mounts`: shows paths of the host's at other paths, and refuses what cannot be guarded.

use std::path::{Path, PathBuf};

use fumehood_guard::files;
use fumehood_guard::git::layout::{is_named, is_repository};
use fumehood_guard::mounts::{Mounts, rebase};
use fumehood_guard::pathmap::within;
use fumehood_guard::walk::{self, Walked, on_host};
use fumehood_protocol::{Access, HostFile, HostKind, Relocation, Source};
use rustix::fs::{CWD, FileType, ResolveFlags};

use super::layout::{Layout, Origin};
use crate::error::refuse;
use crate::quote::quote;
use crate::{Result, Spec};

/// A mount whose source has passed the checks of a grant.
pub struct Checked {
    pub source: Walked,
    pub target: PathBuf,
    pub access: Access,
    pub origin: Origin,
}

/// Adds the mounts to `layout`. Also returns the layout as it would be if each were a grant of its
/// source, for finding what is to be guarded on the host.
pub fn apply(
    spec: &Spec,
    mut mounts: Vec<Checked>,
    layout: &mut Layout,
) -> Result<(Mounts, Option<Layout>)> {
    for mount in &mut mounts {
        mount.target = resolve_target(spec, &mount.target, layout);
    }
    // Of two that are alike, the writable one comes first, and stays.
    mounts.sort_by(|a, b| (&a.target, b.access.write).cmp(&(&b.target, a.access.write)));
    mounts.dedup_by(|a, b| a.target == b.target && a.source.path == b.source.path);
    let (in_place, moved): (Vec<_>, Vec<_>) =
        mounts.into_iter().partition(|it| it.target == it.source.path);
    for mount in &in_place {
        check_overlay(mount, layout)?;
        layout.show(&mount.source, mount.access, mount.origin);
    }
    if moved.is_empty() {
        return Ok(Default::default());
    }

    let guarded = Vec::from_iter(moved.iter().filter(|it| it.origin != Origin::Volume));
    let mut as_grants = layout.clone();
    let mut relocations = Vec::new();
    for mount in &guarded {
        check_source(mount, layout)?;
        as_grants.show(&mount.source, mount.access, mount.origin);
        let primary = primary(mount, &guarded, layout).into();
        let (source, target) = (mount.source.path.clone().into(), mount.target.clone().into());
        relocations.push(Relocation { source, target, primary });
    }
    moved.iter().try_for_each(|mount| place(mount, layout))?;
    relocations.iter().try_for_each(|it| check_alias(it, &moved))?;
    Ok((Mounts::new(&relocations), Some(as_grants)))
}

/// Follows the symlinks that the sandbox has on the way, such as `/bin`. Init follows none.
pub fn resolve_target(spec: &Spec, target: &Path, layout: &Layout) -> PathBuf {
    let layers =
        spec.image.iter().flat_map(|(base, it)| it.sealed.iter().map(Path::new).chain([&**base]));
    let layers = Vec::from_iter(layers.filter_map(|it| files::folder(CWD, it)));
    let read_link = |path: &Path| match layout.nearest(path) {
        Some((at, entry)) => match &entry.source {
            Source::Symlink(to) if at == path => Some(to.clone()),
            _ => None,
        },
        None => {
            let name = path.strip_prefix("/").ok()?;
            let (folder, name) = (Path::new(".").join(name.parent()?), name.file_name()?);
            let mut folders =
                layers.iter().map(|it| files::locate(it, &folder, ResolveFlags::NO_SYMLINKS));
            let newest =
                folders.find_map(|it| it.ok().filter(|it| files::status(it, name).is_some()))?;
            files::link_target(&newest, name).map(Into::into)
        }
    };
    walk::resolve(target, true, read_link).0
}

/// The path by which the guard judges what a mount shows: the source's own if that is granted, or
/// else its path in the mount that shows the most around it.
fn primary(mount: &Checked, all: &[&Checked], layout: &Layout) -> PathBuf {
    let source = &mount.source.path;
    let around = all.iter().filter(|it| within(source, &it.source.path));
    let widest = around.min_by_key(|it| (it.source.path.as_os_str().len(), !it.access.write));
    let widest = widest.filter(|_| layout.grant(source).is_none());
    widest.and_then(|it| rebase(source, &it.source.path, &it.target)).unwrap_or(source.clone())
}

fn check_overlay(mount: &Checked, layout: &Layout) -> Result<()> {
    let (key, source) = (mount.origin.rule(), &mount.source.path);
    let mut grants = layout.grant(source).into_iter().chain(layout.grants_below(source));
    if let Some((top, _)) = grants.find(|(_, it)| matches!(it.source, Source::Overlay(_))) {
        refuse!("{key}: {} would be a way round the overlay on {}", quote(source), quote(top));
    }
    Ok(())
}

fn check_source(mount: &Checked, layout: &Layout) -> Result<()> {
    use Origin::{ReadOnlyWorkspace, Repository, Workspace};
    let (key, source) = (mount.origin.rule(), &mount.source.path);
    check_overlay(mount, layout)?;
    let is_workspace = |origin| [Workspace, ReadOnlyWorkspace, Repository].contains(&origin);
    if let Some((path, _)) = layout.grants_below(source).find(|(_, it)| is_workspace(it.origin)) {
        refuse!(
            "{key}: {} holds {}, which cannot be guarded there; mount the folders beside it",
            quote(source),
            quote(path)
        );
    }
    if is_part_of_repository(source) {
        refuse!(
            "{key}: {} is part of a git repository, which is guarded only as a whole; \
             mount the work tree",
            quote(source)
        );
    }
    Ok(())
}

fn is_part_of_repository(path: &Path) -> bool {
    let exists = |path: &Path| files::status(CWD, path).is_some();
    is_named(path, ".git") || path.ancestors().skip(1).any(|it| is_repository(it, &exists))
}

/// The guard must find the same files at an alias's primary path as at its target.
fn check_alias(alias: &Relocation, all: &[Checked]) -> Result<()> {
    let (source, primary) = (Path::new(&alias.source), Path::new(&alias.primary));
    let differs = |other: &&Checked| {
        let here = rebase(&other.target, primary, source).filter(|it| *it != other.source.path);
        let there = rebase(primary, &other.target, &other.source.path).filter(|it| it != source);
        here.or(there).is_some()
    };
    match all.iter().filter(|_| alias.primary != alias.target).find(differs) {
        Some(other) => refuse!(
            "files.mounts: {} cannot be guarded both at {} and at {}, where {} covers it or a \
             part of it; mount it once",
            quote(source),
            quote(&alias.target),
            quote(primary),
            quote(&other.target)
        ),
        None => Ok(()),
    }
}

fn place(mount: &Checked, layout: &mut Layout) -> Result<()> {
    let (key, target) = (mount.origin.rule(), &*mount.target);
    let Ok(node) = mount.source.node else { refuse!("cannot reach {}", quote(&mount.source.path)) };
    let is_own = ["/proc", "/dev", "/.fumehood"].iter().any(|it| within(target, it))
        && !within(target, "/dev/shm")
        && mount.origin != Origin::Gpu;
    let mut below = layout.below(target).filter(|(_, it)| it.source != Source::Private);
    let taken = |by: &Path| {
        refuse!("{key}: {} is in the way of {}; choose another target", quote(target), quote(by))
    };
    if is_own || target == Path::new("/") {
        refuse!("{key}: every sandbox has its own {}; choose another target", quote(target));
    } else if let Some((path, _)) = below.next() {
        return taken(path);
    }
    drop(below);
    match layout.nearest(target).map(|(top, it)| (top, &it.source, it.origin, it.granted)) {
        Some((top, Source::Host(_), origin, _)) if top == target && origin.is_mount() => {
            refuse!("{key}: {} is the target of two mounts", quote(target))
        }
        // Its mount point would be made on the host.
        Some((top, Source::Host(file), Origin::Mounts | Origin::System, _)) if top != target => {
            let point = rebase(target, top, &file.path).unwrap_or_default();
            let found = walk::walk(None, &point, false);
            let is_alike =
                found.node.is_ok_and(|it| it.kind == node.kind) && found.links.is_empty();
            if is_part_of_repository(&point) {
                refuse!("{key}: {} would cover a part of a git repository", quote(target));
            } else if !is_alike {
                refuse!(
                    "{key}: {} lies in a folder of the host's, so {} must be there as a {}",
                    quote(target),
                    quote(point),
                    if node.kind.is_dir() { "folder" } else { "file" }
                );
            }
        }
        Some((top, _, _, true)) => refuse!(
            "{key}: {} lies in {}, which is granted; choose another target",
            quote(target),
            quote(top)
        ),
        _ => {}
    }
    let kind = if node.kind == FileType::Directory { HostKind::Folder } else { HostKind::File };
    let file = HostFile { path: mount.source.path.clone().into(), identity: node.identity, kind };
    layout.cover(target, Source::Host(file), mount.access, mount.origin);
    Ok(())
}

/// The volumes. They lie in the daemon's state, so they skip the checks of a grant.
pub fn volumes(spec: &Spec) -> impl Iterator<Item = Checked> {
    spec.mounts.iter().filter(|it| it.is_volume).map(|it| Checked {
        source: on_host(&it.source),
        target: it.target.clone(),
        access: Access { write: it.write, ..Access::EXEC },
        origin: Origin::Volume,
    })
}
