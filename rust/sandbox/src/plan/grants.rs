//! Checks a policy's grants against the host, and lays them out.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use fumehood_guard::pathmap::within;
use fumehood_guard::records;
use fumehood_guard::walk::{Walked, on_host};
use fumehood_protocol::{Access, HostFile, HostKind, Source};
use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

use super::layout::Layout;
use super::layout::Origin::{self, Devices, ReadOnlyWorkspace, Sockets, Toolchain, Workspace};
use super::mounts::Checked;
use crate::error::refuse;
use crate::quote::quote;
use crate::{Provided, Purpose, Result, Spec, tree};

pub struct Granted {
    pub workspace: PathBuf,
    pub home: PathBuf,
    /// The paths that a grant names, and whether for writing. They override the guard's defaults.
    pub named: HashMap<PathBuf, bool>,
    /// Where each writable path led, by its name in the spec.
    pub written: HashMap<PathBuf, Walked>,
    /// These are not laid out yet.
    pub mounts: Vec<Checked>,
}

struct RequestedGrant {
    origin: Origin,
    given: PathBuf,
    found: Walked,
    access: Access,
    optional: bool,
    /// For a mount.
    target: Option<PathBuf>,
}

impl RequestedGrant {
    /// The key of the policy that takes paths of its kind.
    fn kind(&self) -> Origin {
        if self.origin == Origin::Gpu && self.target.is_none() { Devices } else { self.origin }
    }
}

/// `tools` are shown as toolchains are, but in an image too, and by no link that a sandbox made.
pub fn apply(spec: &Spec, tools: &[PathBuf], layout: &mut Layout) -> Result<Granted> {
    let (workspace, home) = (on_host(&spec.workspace), on_host(&spec.home));
    let workspace = Some(workspace).filter(|_| spec.empty_base.is_none());
    workspace.iter().try_for_each(|workspace| check_workspace(workspace, &home))?;
    let root = workspace.as_ref().map_or(&spec.workspace, |found| &found.path).clone();
    let wanted = gather(spec, tools, &root, workspace);
    let hidden: Vec<_> = spec.hidden.iter().map(|path| on_host(path).path).collect();

    // A command could have made any symlink in these folders, to widen the next run's grants.
    let hostile = |path: &Path| {
        within(path, &root)
            || wanted.iter().any(|grant| grant.access.write && within(path, &grant.found.path))
    };
    let untrusted_link = |grant: &RequestedGrant| {
        grant.found.links.first()?;
        let is_from_path = grant.origin == Toolchain
            && !tools.contains(&grant.given)
            && !spec.hook_caches.iter().any(|cache| within(&grant.given, on_host(cache).path));
        let is_earlier = |link| !is_from_path && may_be_sandbox_made(spec, link);
        grant.found.links.iter().position(|(link, _)| hostile(link) || is_earlier(link))
    };
    let (direct, linked): (Vec<_>, Vec<_>) =
        wanted.iter().partition(|grant| untrusted_link(grant).is_none());

    let (mut named, mut mounts) = (HashMap::new(), Vec::new());
    for grant in direct {
        match check(grant, &hidden) {
            Ok(()) if grant.origin == Toolchain && home.path.starts_with(&grant.found.path) => {}
            Ok(()) => match grant.target.clone() {
                Some(target) => {
                    let (source, access, origin) =
                        (grant.found.clone(), grant.access, grant.origin);
                    mounts.push(Checked { source, target, access, origin });
                }
                None => show(grant, layout),
            },
            Err(_) if grant.origin == Toolchain => {}
            Err(error) => return Err(error),
        }
        if grant.origin.is_files_key() {
            *named.entry(grant.found.path.clone()).or_default() |= grant.access.write;
        }
    }
    for grant in linked.into_iter().filter(|grant| grant.origin != Toolchain) {
        let path = &grant.found.path;
        let held = layout.grant(path).is_some_and(|(_, entry)| entry.access.includes(grant.access));
        if !held
            || grant.origin.is_mount()
            || [Devices, Workspace, ReadOnlyWorkspace].contains(&grant.origin)
        {
            let link = quote(&grant.found.links[untrusted_link(grant).unwrap_or(0)].0);
            let origin = if grant.origin == ReadOnlyWorkspace { Workspace } else { grant.origin };
            let (key, path) = (origin.rule(), quote(path));
            refuse!(
                "{key}: {link} is a symlink that a command could have made; if {path} is meant, name that"
            );
        }
        layout.link(&grant.found);
        // The target keeps its default protections, because a command may have chosen it.
    }
    for grant in wanted.iter().filter(|grant| !grant.optional) {
        let (key, path) = (grant.origin.rule(), &grant.found.path);
        // A write grant for a missing path can still lift the protection from it.
        let creatable =
            grant.access.write && grant.origin != Devices && layout.writable_grant(path).is_some();
        match grant.found.node {
            Err(Errno::NOENT) if grant.origin.is_mount() => {
                refuse!("{key}: {} does not exist", quote(path))
            }
            Err(Errno::NOENT) if creatable => {}
            Err(Errno::NOENT) if path.to_string_lossy().contains(['*', '$']) => {
                refuse!(
                    "{key}: {} does not exist; a grant expands no glob or variable",
                    quote(path)
                )
            }
            Err(Errno::NOENT) => refuse!(
                "{key}: {} does not exist; create it, or mark it `optional = true` in a policy",
                quote(path)
            ),
            Err(errno) => refuse!("{key}: cannot reach {}: {}", quote(path), errno.kind()),
            Ok(_) => {}
        }
    }

    let home = match spec.image {
        Some(_) => add_persistent_home(spec, Path::new("/root"), layout).map(|_| "/root".into())?,
        None => add_home(spec, home, layout).inspect(|home| add_accounts(spec, home, layout))?,
    };
    let written = wanted.into_iter().filter(|it| it.access.write).map(|it| (it.given, it.found));
    Ok(Granted { workspace: root, home, named, written: written.collect(), mounts })
}

/// Whether a symlink lies in a folder in which any sandbox has made or moved one.
pub fn may_be_sandbox_made(spec: &Spec, link: &Path) -> bool {
    link.ancestors().any(|folder| spec.records.join(records::symlinks_in(folder)).exists())
}

fn check_workspace(workspace: &Walked, home: &Walked) -> Result<()> {
    let path = quote(&workspace.path);
    match workspace.node {
        Err(Errno::NOENT) => refuse!("workspace: {path} does not exist"),
        Err(errno) => refuse!("workspace: cannot reach {path}: {}", errno.kind()),
        Ok(node) if node.kind != FileType::Directory => {
            refuse!("workspace: {path} is not a folder")
        }
        Ok(_) if home.path.starts_with(&workspace.path) => refuse!(
            "workspace: {path} would hand over the whole home folder; \
             run from a project's folder, or name one with --workspace"
        ),
        Ok(_) => Ok(()),
    }
}

fn gather(
    spec: &Spec,
    tools: &[PathBuf],
    root: &Path,
    workspace: Option<Walked>,
) -> Vec<RequestedGrant> {
    let (origin, access) = match spec.read_only {
        true => (ReadOnlyWorkspace, Access::EXEC),
        false => (Workspace, Access::WRITE_EXEC),
    };
    let given = spec.workspace.clone();
    let workspace = workspace.map(|found| RequestedGrant {
        origin,
        given,
        found,
        access,
        optional: false,
        target: None,
    });
    let mut wanted = Vec::from_iter(workspace);
    let mut want = |origin, path: &Path, access, optional| {
        let (given, found) = (spec.workspace.join(path), on_host(&root.join(path)));
        if found.path != Path::new("/") || origin == Toolchain || origin == Devices {
            return wanted.push(RequestedGrant {
                origin,
                given,
                found,
                access,
                optional,
                target: None,
            });
        }
        // The root itself stays the sandbox's own, as do the folders that are always private.
        for (part, _) in tree::list(&found.path) {
            let found = on_host(&part);
            let private = ["/proc", "/dev", "/tmp"].iter().any(|own| found.path.starts_with(own));
            if !private && found.path != Path::new("/") {
                wanted.push(RequestedGrant {
                    origin,
                    given: part,
                    found,
                    access,
                    optional: true,
                    target: None,
                });
            }
        }
    };
    for (origin, grants, access) in [
        (Origin::Write, &spec.write, Access::WRITE_EXEC),
        (Origin::Read, &spec.read, Access::EXEC),
        (Sockets, &spec.sockets, Access { connect: true, ..Access::READ }),
        (Devices, &spec.devices, Access::WRITE),
    ] {
        grants.iter().for_each(|grant| want(origin, &grant.path, access, grant.optional));
    }
    spec.gpu.devices.iter().for_each(|path| want(Origin::Gpu, path, Access::WRITE, false));
    // The host's programs are of no use in an image.
    let toolchains = spec.toolchains.iter().filter(|_| spec.image.is_none());
    toolchains.chain(tools).for_each(|path| want(Toolchain, path, Access::EXEC, true));
    for (origin, mounts) in [(Origin::Mounts, &spec.mounts), (Origin::Gpu, &spec.gpu.files)] {
        wanted.extend(mounts.iter().filter(|it| !it.is_volume).map(|it| RequestedGrant {
            origin,
            given: spec.workspace.join(&it.source),
            found: on_host(&root.join(&it.source)),
            access: Access { write: it.write, ..Access::EXEC },
            optional: false,
            target: Some(it.target.clone()),
        }));
    }
    wanted
}

fn check(grant: &RequestedGrant, hidden: &[PathBuf]) -> Result<()> {
    use FileType::{BlockDevice, CharacterDevice, Directory, Socket};
    let (key, path) = (grant.origin.rule(), &grant.found.path);
    if hidden.iter().any(|hidden| within(path, hidden)) {
        refuse!("{key}: {} belongs to the daemon, and cannot be granted", quote(path));
    }
    if path.starts_with("/proc") || ["/", "/dev"].iter().any(|own| path == Path::new(own)) {
        refuse!("{key}: every sandbox has its own {}, so it cannot be granted", quote(path));
    }
    let problem = match (grant.kind(), grant.found.node.map(|node| node.kind)) {
        (_, Err(_)) | (Sockets, Ok(Socket | Directory)) => return Ok(()),
        (Devices, Ok(CharacterDevice | BlockDevice | Directory)) if path.starts_with("/dev") => {
            return Ok(());
        }
        (Sockets, _) => "is not a socket, or a folder of sockets",
        (Devices, _) => "is not a device, or a folder of devices, in /dev",
        (_, Ok(Socket)) => "is a socket; grant it in files.sockets",
        (_, Ok(CharacterDevice | BlockDevice)) => "is a device; grant it in files.devices",
        _ => return Ok(()),
    };
    refuse!("{key}: {} {problem}", quote(path))
}

fn show(grant: &RequestedGrant, layout: &mut Layout) {
    match grant.kind() {
        Devices => layout.show_as(&grant.found, HostKind::Device, grant.access, grant.origin),
        _ => layout.show(&grant.found, grant.access, grant.origin),
    }
}

/// Puts the private home where the caller's is, so that toolchains below it keep their paths.
fn add_home(spec: &Spec, home: Walked, layout: &mut Layout) -> Result<PathBuf> {
    let holder = layout
        .nearest(&home.path)
        .map(|(_, entry)| (entry.origin, entry.source == Source::Private));
    let (name, home) = match holder {
        Some((origin, _)) if origin.is_files_key() && spec.persistent_home.is_some() => {
            refuse!(
                "home: {} shows the real home folder in its place; grant less, or drop `home`",
                origin.rule()
            )
        }
        Some((origin, _)) if origin.is_files_key() => {
            layout.link(&home);
            return Ok(spec.home.clone());
        }
        None | Some((_, true)) if home.path != Path::new("/") => (spec.home.clone(), home),
        // Service accounts have homes such as / and /usr/sbin.
        _ => ("/.fumehood/home".into(), on_host(Path::new("/.fumehood/home"))),
    };
    layout.link(&home);
    if !add_persistent_home(spec, &home.path, layout)? {
        layout.put(&home.path, Source::Private, Access::WRITE_EXEC);
    }
    Ok(name)
}

/// Mounts the persistent home. Returns false if the policy names none.
fn add_persistent_home(spec: &Spec, place: &Path, layout: &mut Layout) -> Result<bool> {
    let Some(Walked { path, node, .. }) = spec.persistent_home.as_deref().map(on_host) else {
        return Ok(false);
    };
    let Ok(node) = node else { refuse!("home: cannot reach {}", quote(path)) };
    let folder = HostFile { path: path.into(), identity: node.identity, kind: HostKind::Folder };
    layout.put(place, Source::Host(folder), Access::WRITE_EXEC);
    Ok(true)
}

pub fn provide(spec: &Spec, layout: &mut Layout) -> Result<()> {
    for Provided { path, source, purpose } in &spec.provided {
        let found = on_host(source);
        let Ok(node) = found.node else { refuse!("cannot reach {}", quote(source)) };
        let kind = if found.is(FileType::Directory) { HostKind::Folder } else { HostKind::File };
        let file = HostFile { path: found.path.into(), identity: node.identity, kind };
        let access = if *purpose == Purpose::ExecCanary { Access::EXEC } else { Access::READ };
        layout.provide(path, Source::Host(file), access, Origin::Provided)?;
    }
    Ok(())
}

fn add_accounts(spec: &Spec, home: &Path, layout: &mut Layout) {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    let home = home.to_str().filter(|home| !home.contains([':', '\n'])).unwrap_or("/");
    let mut passwd = format!("{}:x:{uid}:{gid}::{home}:/bin/sh\n", spec.user);
    let mut group = format!("{}:x:{gid}:\n", spec.group);
    // Files of users that the sandbox does not know show as 65534.
    for (id, user_name, group_name) in [(0, "root", "root"), (65534, "nobody", "nogroup")] {
        if id != uid {
            passwd += &format!("{user_name}:x:{id}:{id}::/:/bin/false\n");
        }
        if id != gid {
            group += &format!("{group_name}:x:{id}:\n");
        }
    }
    layout.put("/etc/passwd", Source::File(passwd.into()), Access::READ);
    layout.put("/etc/group", Source::File(group.into()), Access::READ);
}
