//! Sets up a sandbox from the daemon's requests: its root, Landlock rulesets, broker and limits.

use std::os::fd::{AsFd, OwnedFd};

use fumehood_protocol::{Amendment, Channel, HOSTNAME, RESOLVER, Reply, Request};
use fumehood_sys::{net, signal};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Signal, set_dumpable_behavior, umask};
use rustix::thread::CpuSet;

use crate::broker::{Broker, PreparedGuard};
use crate::failure::{Result, StepContext};
use crate::process::child::{Confinement, InitConfig};
use crate::process::limits::LimitMonitor;
use crate::process::spawner::Spawner;
use crate::rootfs::Root;
use crate::rootfs::grants::{self, Scaffolding};
use crate::rootfs::landlock;

pub struct Sandbox {
    pub root: Root,
    pub spawner: Spawner,
    pub broker: Broker,
    pub limits: LimitMonitor,
    pub signals: OwnedFd,
    scaffolding: Scaffolding,
}

/// `None` if this init was only asked to lend a mount.
pub fn build(control: &Channel, init: InitConfig) -> Result<Option<Sandbox>> {
    set_dumpable_behavior(DumpableBehavior::NotDumpable).step("hide init's memory")?;
    signal::reset_all();
    umask(Mode::from_raw_mode(0o022));
    rustix::system::sethostname(HOSTNAME.as_bytes()).step("set the host name")?;
    // Look-ups with AI_ADDRCONFIG fail while 127.0.0.1 is the only address.
    net::raise_loopback(RESOLVER).step("raise the loopback")?;
    allow_ping();
    let signals = signal::descriptor(&[Signal::CHILD, Signal::TERM]).step("watch signals")?;
    let mut spawner = Spawner::spawn(init)?;

    let (mut prepared, mut cgroups) = (None, Vec::new());
    let (mut config, mut fds) = loop {
        match control.receive().step("read a request")? {
            (Request::Prepare(steps), fds) if prepared.is_none() => {
                prepared.insert(Root::new(None, None)?).add_all(&steps)?;
                cgroups = fds;
            }
            (Request::Lend(tree), _) if prepared.is_none() => {
                control.send(&Reply::Done, &[grants::build(&tree)?.as_fd()]).step("reply")?;
                return Ok(None);
            }
            (Request::Build(config), fds) => break (*config, fds),
            _ => return Err(Errno::PROTO).step("serve a request before the sandbox is built"),
        }
    };
    if let Some(name) = &config.hostname {
        rustix::system::sethostname(name.as_bytes()).step("set the host name")?;
    }
    let storage = config.takes_storage.then(|| fds.pop()).flatten();
    let is_own = storage.is_none();
    let root = prepared.map_or_else(|| Root::new(config.image.as_ref(), storage), Ok)?;
    if let Some(bytes) = config.storage.filter(|_| is_own) {
        LimitMonitor::resize(&root, bytes).step("limit the private folders")?;
    }
    root.add_all(&config.steps)?;
    let (limits, prepared) = (LimitMonitor::new(&config)?, PreparedGuard::new(&mut config)?);
    let rulesets = config
        .nesting
        .is_none()
        .then(|| landlock::rulesets(&root, &config, &prepared.outside_folders()));
    let rulesets = rulesets.transpose()?;
    config.masks.iter().try_for_each(|path| root.mask(path.as_ref()).step_at("hide", path))?;
    root.enter()?;
    let private = rustix::fs::fstat(&root.private_tmpfs).step("examine private storage")?;
    let (broker, dispatcher) = Broker::new(prepared, &config, init.as_root, private.st_dev)?;
    let (filter, processes) = (config.filter, limits.process_rlimit());
    let cgroups = if fds.is_empty() { cgroups } else { fds };
    let processors = config.processors.iter().fold(None, |set: Option<CpuSet>, processor| {
        let mut set = set.unwrap_or_default();
        set.set(*processor);
        Some(set)
    });
    let confinement = Confinement { init, filter, cgroups, processes, processors };
    spawner.confine(rulesets, dispatcher, confinement);
    control.send(&Reply::Built, &[root.top.as_fd()]).step("reply")?;
    spawner.fork_standby();
    Ok(Some(Sandbox {
        root,
        spawner,
        broker,
        limits,
        signals,
        scaffolding: Scaffolding::default(),
    }))
}

impl Sandbox {
    /// The guard knows of a path for as long as it is mounted.
    pub fn amend(&mut self, amendment: Amendment, trees: &[OwnedFd]) -> Result<()> {
        let Amendment { detach, config, attach, links } = amendment;
        self.broker.flush_staged(false);
        for tree in &detach {
            let release = || self.broker.release(tree.path());
            let has_mounts_below = tree.steps.len() + tree.masks.len() > 1;
            grants::detach(tree.path(), has_mounts_below, release, self.broker.tracer())?;
        }
        self.scaffolding.tidy(&self.root, &links);
        self.broker.replace_rules(config).step("give the guard its new rules")?;
        for (tree, mounts) in attach.iter().zip(trees) {
            self.scaffolding.attach(&self.root, tree.path(), mounts)?;
        }
        links.iter().try_for_each(|(path, to)| self.scaffolding.link(&self.root, path.as_ref(), to))
    }
}

/// Lets every group open ICMP echo sockets in the sandbox's own network, so that `ping` needs no
/// capability. Where `/proc/sys` is read-only, as in some containers, only `ping` is lost.
fn allow_ping() {
    let map = std::fs::read_to_string("/proc/self/gid_map").unwrap_or_default();
    let numbers = Vec::from_iter(map.split_whitespace().filter_map(|it| it.parse::<u64>().ok()));
    let ends =
        numbers.as_chunks().0.iter().flat_map(|[first, _, count]| [*first, first + count - 1]);
    if let Some((low, high)) = ends.clone().min().zip(ends.max()) {
        let range = format!("{low} {}", high.min(i32::MAX as u64));
        let _ = std::fs::write("/proc/sys/net/ipv4/ping_group_range", range);
    }
}
