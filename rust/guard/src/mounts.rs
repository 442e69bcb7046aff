//! Translates between the host's paths and a sandbox's, for what is mounted at another path.
//!
//! The guard reads files by their paths in the sandbox, but rules and records name the host's.
//! A mount of something that the sandbox also sees elsewhere is an alias. It is judged by that
//! other, primary path, where the guard can see the repository and the workspace around it.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fumehood_protocol::Relocation;

use crate::pathmap::{PathMap, normalize, within};

/// By their targets.
#[derive(Clone, Default)]
pub struct Mounts(Arc<PathMap<Relocation>>);

impl Mounts {
    pub fn new(mounts: &[Relocation]) -> Self {
        Self(Arc::new(mounts.iter().map(|it| (&it.target, it.clone())).collect()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Relocation> {
        self.0.iter().map(|(_, mount)| mount)
    }

    /// The host's path of what the sandbox has at `path`.
    pub fn on_host<'a>(&self, path: &'a Path) -> Cow<'a, Path> {
        let mount = self.0.above(path).next();
        mount
            .and_then(|(_, it)| rebase(path, &it.target, &it.source))
            .map_or(path.into(), Cow::Owned)
    }

    /// The primary path, if `path` lies in an alias.
    pub fn primary(&self, path: &Path) -> Option<PathBuf> {
        let (_, mount) = self.0.above(path).next().filter(|(_, it)| it.primary != it.target)?;
        rebase(path, &mount.target, &mount.primary)
    }

    pub(crate) fn judged<'a>(&self, path: &'a Path) -> Cow<'a, Path> {
        self.primary(path).map_or(path.into(), Cow::Owned)
    }

    /// The paths at which mounts show the host's `path`.
    pub fn inside(&self, path: &Path) -> impl Iterator<Item = PathBuf> {
        let names = self.iter().filter_map(move |it| rebase(path, &it.source, &it.target));
        names.filter(move |name| self.on_host(name) == path)
    }

    /// The same, and the targets of the mounts that show a part of it.
    pub fn showing(&self, path: &Path) -> Vec<PathBuf> {
        let parts = self.iter().filter(|it| within(it.source.as_ref(), path) && it.source != path);
        self.inside(path).chain(parts.map(|it| PathBuf::from(&it.target))).collect()
    }

    /// The path by which the guard knows the host's `path`.
    pub(crate) fn known_as(&self, path: &Path) -> PathBuf {
        self.inside(path).next().map_or(path.into(), |it| self.judged(&it).into())
    }

    /// Whether a path that is stored in `folder` leads to the same file on the host as inside.
    pub(crate) fn agrees(&self, folder: &Path, named: &Path) -> bool {
        self.on_host(&normalize(&folder.join(named)))
            == normalize(&self.on_host(folder).join(named))
    }

    /// Asks about `path`, and then about the file's other paths, on the host and inside.
    pub(crate) fn by_any_name<T>(
        &self,
        path: &Path,
        ask: impl Fn(&Path) -> Option<T>,
    ) -> Option<T> {
        ask(path).or_else(|| {
            let host = (!self.is_empty()).then(|| self.on_host(path))?;
            let names = self.inside(&host).chain([host.to_path_buf()]);
            names.filter(|name| name != path).find_map(|name| ask(&name))
        })
    }
}

/// Where `path` is if the folder `from` is at `to`. `None` if it does not lie in there.
pub fn rebase(path: &Path, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Option<PathBuf> {
    let rest = within(path, &from).then(|| path.strip_prefix(from).ok())??;
    Some(to.as_ref().iter().chain(rest).collect())
}
