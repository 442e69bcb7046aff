//! Compares what commands attempt with the plan, and records events. The audit enforces nothing.

mod canaries;
#[cfg(test)]
mod fuzz;
mod judge;
mod log;
mod observer;
mod reader;
mod routine;
mod strays;

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, RwLock, Weak};

pub use log::{Action, Basis, Event};
pub use observer::Observer;
pub use reader::AttemptReader;

use self::canaries::Canaries;
use self::log::Log;
use crate::Result;
use crate::plan::Plan;

/// The most entries in each of the tables that a command can grow.
const MAX_REMEMBERED: usize = 100_000;

/// The audit state that all commands of one sandbox share.
pub struct Audit {
    /// As the sandbox was built.
    pub plan: Arc<Plan>,
    /// The same, with the paths that are granted now.
    current: RwLock<Arc<Plan>>,
    pub root: OwnedFd,
    log: Arc<Mutex<Log>>,
    canaries: Arc<Canaries>,
    /// The unix sockets that the sandbox made itself, and so may reach.
    sockets: Mutex<HashSet<OsString>>,
    readers: Mutex<Vec<Weak<AttemptReader>>>,
}

impl Audit {
    pub fn new(plan: Plan, root: OwnedFd, predecessor: Option<&Self>) -> Result<Self> {
        let (log, canaries) = match predecessor {
            Some(old) => (old.log.clone(), old.canaries.clone()),
            None => (Arc::default(), Canaries::new(&plan.provided)?.into()),
        };
        let (sockets, readers) = Default::default();
        let plan = Arc::new(plan);
        Ok(Self { current: plan.clone().into(), plan, root, log, canaries, sockets, readers })
    }

    pub fn current_plan(&self) -> Arc<Plan> {
        self.current.read().unwrap().clone()
    }

    /// What has been attempted so far is judged by the old plan.
    pub fn replace_plan(&self, plan: Plan) {
        self.catch_up();
        *self.current.write().unwrap() = plan.into();
    }

    /// The events since the last call.
    pub fn take(&self) -> Vec<Event> {
        self.catch_up();
        for path in self.canaries.read() {
            self.log().add(Event::canary(Action::Read, &path));
        }
        self.log().take()
    }

    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap()
    }

    /// Records every attempt that the broker has reported so far.
    pub fn catch_up(&self) {
        let readers = Vec::from_iter(self.readers.lock().unwrap().iter().filter_map(Weak::upgrade));
        readers.iter().for_each(|reader| _ = reader.drain());
    }

    fn add_reader(&self, reader: &Arc<AttemptReader>) {
        let mut readers = self.readers.lock().unwrap();
        readers.retain(|it| it.strong_count() > 0);
        readers.push(Arc::downgrade(reader));
    }
}
