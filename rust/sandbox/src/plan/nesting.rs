//! What changes in the mounts of a sandbox whose commands may make their own.

use std::path::Path;

use fumehood_guard::walk::on_host;
use fumehood_protocol::{Access, MountStep, NestingConfig, Source};

use super::layout::{Layout, Origin};
use crate::Spec;

/// Adds what container runtimes do not start without.
pub fn show_needs(spec: &Spec, layout: &mut Layout) {
    layout.put("/sys/fs/cgroup", Source::Folder, Access::READ);
    if spec.image.is_none() {
        layout.put("/run", Source::Private, Access::WRITE_EXEC);
        // It says which signatures an image needs, and holds no login.
        let policy = on_host(Path::new("/etc/containers/policy.json"));
        layout.show(&policy, Access::READ, Origin::System);
    }
}

/// Makes `/proc` writable and takes its masks away, since the kernel would otherwise let no command
/// mount a new one or map ids. Returns what the broker must enforce in their place.
pub fn open_proc(steps: &mut Vec<MountStep>) -> NestingConfig {
    let is_mask =
        |it: &mut MountStep| it.source == Source::Mask && Path::new(&it.path).starts_with("/proc");
    let hidden_in_proc = steps.extract_if(.., is_mask).map(|it| it.path).collect();
    let proc = steps.iter_mut().find(|it| it.source == Source::Proc);
    let before = proc.map(|it| std::mem::replace(&mut it.access, Access::WRITE));
    NestingConfig { hidden_in_proc, proc_is_read_only: before.is_none_or(|it| !it.write) }
}
