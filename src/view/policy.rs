//! Takes back what the kernel and the open files have kept from an earlier policy.

use std::time::Duration;

use super::View;
use super::cache::Notice;
use super::files::Body;
use super::nodes::Layer;

/// A reply that was worked out under the old policy can reach the kernel late. This is longer than the kernel's caches
/// take to expire each name a second time.
const LATE_REPLIES: Duration = Duration::from_millis(80);

impl View {
    /// Returns once nothing is served by the masker's earlier policy any more, apart from git's objects.
    pub fn policy_changed(&self) {
        self.builds.private.set_paths(&self.masker.policy().paths);
        let handles = Vec::from_iter(self.handles.lock().values().cloned());
        for handle in handles {
            let is_initial = matches!(*handle.body.lock(), Body::Initial(_));
            let Some(entry) = is_initial.then(|| self.private_entry(handle.node).ok().flatten()) else { continue };
            let content = entry.and_then(|(path, _)| self.initial_content(&path).ok()).unwrap_or_default();
            if let Body::Initial(bytes) = &mut *handle.body.lock() {
                *bytes = content.into();
            }
        }
        let events = self.outside.buffer.lock();
        self.doubt_everything();
        drop(events);
        self.wait_for_kernel();
        std::thread::sleep(LATE_REPLIES);
        self.wait_for_kernel();
    }

    /// Empties the open files whose objects a rebuild has taken out of a shadow.
    pub fn revoke_old_objects(&self) {
        let handles = Vec::from_iter(self.handles.lock().values().cloned());
        for handle in handles {
            let is_git = self.nodes.lock().get(handle.node).is_ok_and(|node| node.layer == Layer::Git);
            let Body::File(_, opened) = handle.body.lock().clone() else { continue };
            let path = self.nodes.lock().path(handle.node).unwrap_or_else(|_| handle.path.clone());
            let is_gone = || self.overlay.stat(&path).ok().is_none_or(|now| now.id != opened.id);
            if is_git && handle.path.iter().any(|name| name == "objects") && is_gone() {
                *handle.body.lock() = Body::Initial([].into());
                self.notify(Notice::Content(handle.node));
            }
        }
        self.wait_for_kernel();
    }

    fn wait_for_kernel(&self) {
        self.cache.get().inspect(|cache| cache.wait());
    }
}
