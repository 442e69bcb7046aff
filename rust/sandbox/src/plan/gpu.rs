//! The parts of `gpu` that are neither a device nor a mount.

use std::path::Path;

use fumehood_guard::pathmap::{bytes, last_name};
use fumehood_guard::walk::on_host;
use fumehood_protocol::{Access, Source};

use super::layout::{Layout, Origin};
use super::mounts::resolve_target;
use crate::Spec;

/// Adds the driver's symlinks, and lets its libraries load whatever `exec.allow` says.
pub fn complete(spec: &Spec, layout: &mut Layout) {
    for (path, target) in &spec.gpu.links {
        let Some((folder, name)) = path.parent().zip(path.file_name()) else { continue };
        let path = resolve_target(spec, folder, layout).join(name);
        if layout.nearest(&path).is_none_or(|(at, _)| at != path) {
            layout.put(path, Source::Symlink(target.into()), Access::READ);
        }
    }
    for file in spec.gpu.files.iter().filter(|_| spec.exec_allow.is_some()) {
        let found = on_host(&file.source);
        let is_library = memchr::memmem::find(bytes(last_name(&found.path)), b".so").is_some();
        if is_library && layout.grant(&found.path).is_some_and(|(_, it)| !it.access.write) {
            layout.show(&found, Access::EXEC, Origin::Gpu);
        }
    }
}

/// Whether `--gpu` grants this device even on a host without a CDI spec.
pub fn is_device(path: &Path) -> bool {
    bytes(path).strip_prefix(b"/dev/nvidia").is_some_and(|rest| {
        matches!(rest, b"ctl" | b"-uvm" | b"-uvm-tools" | b"-modeset")
            || !rest.is_empty() && rest.iter().all(u8::is_ascii_digit)
    })
}
