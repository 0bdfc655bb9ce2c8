//! Known values: secrets that are masked wherever they turn up, because a protected file or a task has them.
//!
//! They only ever grow during a session, so that a rotated key stays masked. Each time they grow, the detector's
//! engine is built anew with them.

use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

use crate::detect::Engine;
use crate::error::{Context, Result};
use crate::fault::Answer;
use crate::secret::Secret;
use crate::store::Store;

#[derive(Default)]
struct Values {
    by_hash: FxHashMap<u64, Secret>,
    /// How many of the store's known values are among them.
    from_store: usize,
}

pub(crate) struct KnownValues {
    store: Arc<Store>,
    /// The policy's rules, with no known value.
    pub(super) rules: Engine,
    values: Mutex<Values>,
    engine: RwLock<Arc<Engine>>,
    on_change: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl KnownValues {
    pub(super) fn new(store: Arc<Store>, rules: Engine) -> Self {
        let engine = RwLock::new(Arc::new(rules.clone()));
        Self { store, rules, values: Mutex::default(), engine, on_change: OnceLock::new() }
    }

    /// The rules together with the values that are known so far.
    pub fn engine(&self) -> Engine {
        Engine::clone(&self.engine.read())
    }

    /// Whether no value has been learnt since `engine` was handed out.
    pub(super) fn is_latest(&self, engine: &Arc<Engine>) -> bool {
        Arc::ptr_eq(engine, &self.engine.read())
    }

    /// The engine, after learning what other sessions have put in the store.
    pub(super) fn current_engine(&self) -> Answer<Arc<Engine>> {
        let seen = self.values.lock().from_store;
        let contents = self.store.current()?;
        if contents.known.len() != seen {
            let values = contents.known.clone();
            drop(contents);
            let count = values.len();
            self.learn(values);
            self.values.lock().from_store = count;
        }
        Ok(self.engine.read().clone())
    }

    /// Sets what is called once the known values have changed. Any thread may call it, with no lock of this type held.
    pub fn on_change(&self, call: impl Fn() + Send + Sync + 'static) {
        let _ = self.on_change.set(Box::new(call));
    }

    /// Adds known values for this session.
    pub fn learn(&self, values: Vec<Secret>) {
        if values.is_empty() {
            return;
        }
        let mut known = self.values.lock();
        let before = known.by_hash.len();
        known.by_hash.extend(values.into_iter().map(|value| (self.store.hash(&[value.expose()]), value)));
        if known.by_hash.len() == before {
            return;
        }
        let engine = self.rules.with_known(&Vec::from_iter(known.by_hash.values().cloned()));
        if engine.fingerprint() == self.engine.read().fingerprint() {
            return;
        }
        *self.engine.write() = Arc::new(engine);
        drop(known);
        if let Some(call) = self.on_change.get() {
            call();
        }
    }

    /// Adds known values to the store, so that every session of the project masks them.
    pub fn remember(&self, values: &[Secret]) -> Result<()> {
        let none = self.rules.fingerprint();
        let counts = |value: &&Secret| self.rules.with_known(std::slice::from_ref(value)).fingerprint() != none;
        let strong: Vec<&Secret> = values.iter().filter(counts).collect();
        let stored = self.store.update(|contents, batch| {
            let new = strong.into_iter().filter(|value| !contents.known.contains(value));
            new.for_each(|value| batch.known(value.clone()));
        });
        stored.and_then(|()| self.current_engine()).map(drop).context(|| "cannot write to the store")
    }
}
