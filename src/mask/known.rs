//! Known values: secrets that are masked wherever they turn up, because a protected file or a task has them.
//!
//! They only grow during a session, so that a rotated key stays masked, unless the user loosens the policy. Each time
//! they change, the detector's engine is built anew with them.

use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use rustc_hash::{FxHashMap, FxHashSet};

use super::given::Given;
use super::passwords::Passwords;
use crate::backing::FileId;
use crate::detect::Engine;
use crate::error::{Context, Result};
use crate::fault::Answer;
use crate::secret::Secret;
use crate::store::Store;

#[derive(Default)]
struct Values {
    by_hash: FxHashMap<u64, Secret>,
    /// The hashes of those that this session has found by itself, and so would know without the store.
    own: FxHashSet<u64>,
}

pub(crate) struct KnownValues {
    store: Arc<Store>,
    /// The policy's rules, with no known value.
    rules: RwLock<Engine>,
    values: Mutex<Values>,
    /// The store's known values as they were last learnt.
    from_store: RwLock<Vec<Secret>>,
    engine: RwLock<Arc<Engine>>,
    passwords: RwLock<Option<Arc<Passwords>>>,
    /// The files that the agent has written since they were last searched for its guesses at those passwords.
    pub(super) unsearched: Mutex<FxHashSet<FileId>>,
    on_change: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl KnownValues {
    pub(super) fn new(store: Arc<Store>, rules: Engine) -> Self {
        let engine = RwLock::new(Arc::new(rules.clone()));
        Self {
            store,
            rules: RwLock::new(rules),
            values: Mutex::default(),
            from_store: RwLock::default(),
            engine,
            passwords: RwLock::default(),
            unsearched: Mutex::default(),
            on_change: OnceLock::new(),
        }
    }

    /// The rules together with the values that are known so far.
    pub fn engine(&self) -> Engine {
        Engine::clone(&self.engine.read())
    }

    /// The human passwords that are known so far. The engine is replaced whenever they change.
    pub(super) fn passwords(&self) -> Option<Arc<Passwords>> {
        self.passwords.read().clone()
    }

    /// Whether no value has been learnt since `engine` was handed out.
    pub(super) fn is_latest(&self, engine: &Arc<Engine>) -> bool {
        Arc::ptr_eq(engine, &self.engine.read())
    }

    /// The engine, after learning what other sessions have put in the store.
    pub(super) fn current_engine(&self) -> Answer<Arc<Engine>> {
        let contents = self.store.current()?;
        if contents.known != *self.from_store.read() {
            let values = contents.known.clone();
            drop(contents);
            self.add(values.clone());
            *self.from_store.write() = values;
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
        self.values.lock().own.extend(values.iter().map(|value| self.store.hash(&[value.expose()])));
        self.add(values);
    }

    /// Replaces the policy's rules.
    pub(super) fn set_rules(&self, rules: Engine) {
        self.rebuild(|_| *self.rules.write() = rules);
    }

    /// Forgets those of `values` that are not `kept`.
    pub(super) fn forget(&self, values: &[Secret], kept: &[Secret]) {
        let hash = |value: &Secret| self.store.hash(&[value.expose()]);
        let kept: FxHashSet<u64> = kept.iter().map(hash).collect();
        self.rebuild(|known| {
            for gone in values.iter().map(hash).filter(|hash| !kept.contains(hash)) {
                known.by_hash.remove(&gone);
                known.own.remove(&gone);
            }
        });
    }

    /// Makes `change`, and builds the engine anew, so that each file is scanned again.
    fn rebuild(&self, change: impl FnOnce(&mut Values)) {
        let mut known = self.values.lock();
        change(&mut known);
        let passwords = Vec::from_iter(known.by_hash.values().filter(|it| Engine::is_human_password(it.expose())));
        *self.passwords.write() = Passwords::new(&self.store, &passwords).map(Arc::new);
        let engine = self.rules.read().with_known(&Vec::from_iter(known.by_hash.values().cloned()));
        *self.engine.write() = Arc::new(engine);
        drop(known);
        self.on_change.get().inspect(|call| call());
    }

    /// Makes `other` mask every value that is known here.
    pub fn share_with(&self, other: &Self) {
        let values = self.values.lock().by_hash.values().cloned().collect();
        other.add(values);
    }

    /// Learns what other sessions have put in the store.
    pub fn catch_up(&self) -> Result<()> {
        self.current_engine().map(drop).context(|| "cannot read the store")
    }

    /// Whether this session would know `value` without the store.
    pub fn has_own(&self, value: &Secret) -> bool {
        self.values.lock().own.contains(&self.store.hash(&[value.expose()]))
    }

    fn add(&self, values: Vec<Secret>) {
        if values.is_empty() {
            return;
        }
        let mut known = self.values.lock();
        let before = known.by_hash.len();
        let is_password = |value: &&Secret| Engine::is_human_password(value.expose());
        let is_new = |value: &Secret| !known.by_hash.contains_key(&self.store.hash(&[value.expose()]));
        let any_new_password = values.iter().filter(is_password).any(is_new);
        known.by_hash.extend(values.into_iter().map(|value| (self.store.hash(&[value.expose()]), value)));
        if known.by_hash.len() == before {
            return;
        }
        let engine = self.rules.read().with_known(&Vec::from_iter(known.by_hash.values().cloned()));
        if any_new_password {
            let passwords: Vec<&Secret> = known.by_hash.values().filter(is_password).collect();
            *self.passwords.write() = Passwords::new(&self.store, &passwords).map(Arc::new);
        } else if engine.fingerprint() == self.engine.read().fingerprint() {
            return;
        }
        *self.engine.write() = Arc::new(engine);
        drop(known);
        if let Some(call) = self.on_change.get() {
            call();
        }
    }

    /// Stores the secret parts of what a task is given, so that every session of the project masks them. Those that a
    /// protected file supplies are not stored.
    pub fn remember(&self, given: &[Given]) -> Result<()> {
        let (mut needed, rules) = (Vec::<Secret>::new(), self.rules.read().clone());
        for value in given.iter().flat_map(|given| given.secret_parts(&rules)) {
            let is_strong = || rules.with_known(std::slice::from_ref(&value)).fingerprint() != rules.fingerprint();
            if !self.has_own(&value) && !needed.contains(&value) && is_strong() {
                needed.push(value);
            }
        }
        let stored = self.store.update(|contents, batch| {
            needed.into_iter().filter(|value| !contents.known.contains(value)).for_each(|value| batch.known(value));
        });
        stored.and_then(|()| self.current_engine()).map(drop).context(|| "cannot write to the store")
    }
}
