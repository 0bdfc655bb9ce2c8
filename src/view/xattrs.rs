//! Extended attributes. The values of `user.*` are masked, and a masked value that is copied back is restored.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use parking_lot::Mutex;
use rustix::fs::{self, XattrFlags};

use super::View;
use super::ids::NodeId;
use super::nodes::Layer;
use super::request::{Caller, Request};
use super::resolve::Target;
use crate::backing::{Errno, Io, by_descriptor};
use crate::detect;
use crate::fault::{Answer, Fault};
use crate::secret::Secret;

/// The most that an attribute's value or the list of names can hold.
const XATTR_MAX: usize = 64 << 10;

const REMEMBERED: usize = 1024;

/// The rule in the log when a write would put a placeholder in an attribute, or replace a masked value.
const MASKED: &str = "a masked attribute";

struct Reading {
    pid: u32,
    name: OsString,
    masked: Vec<u8>,
    real: Secret,
}

/// The masked values that were read last, the latest first. A save copies them to its temporary file.
#[derive(Default)]
pub(super) struct Readings(Mutex<VecDeque<Reading>>);

impl View {
    fn masked_xattr(&self, name: &OsStr, value: &[u8]) -> Option<Vec<u8>> {
        // Browsers and curl note a download's URL here, credentials and all.
        let is_text = self.masker.masks() && name.as_bytes().starts_with(b"user.");
        is_text.then(|| self.masker.known.engine().mask(value)).filter(|masked| masked != value)
    }

    pub fn xattr(&self, caller: &Caller, id: NodeId, name: &OsStr) -> Answer<Vec<u8>> {
        let target = self.readable(caller, id)?.ok_or_else(|| Fault::new(Errno::NODATA, "it is an emptied file"))?;
        let value = real_xattr(&target, name)?;
        let Some(masked) = self.masked_xattr(name, &value) else { return Ok(value) };
        let mut readings = self.xattr_readings.0.lock();
        readings.truncate(REMEMBERED - 1);
        readings.push_front(Reading {
            pid: caller.pid,
            name: name.into(),
            masked: masked.clone(),
            real: Secret::new(value),
        });
        Ok(masked)
    }

    /// The names, each followed by a NUL.
    pub fn xattr_names(&self, caller: &Caller, id: NodeId) -> Answer<Vec<u8>> {
        let mut names = Vec::with_capacity(XATTR_MAX);
        if let Some(target) = self.readable(caller, id)? {
            fs::listxattr(by_descriptor(&target.fd), rustix::buffer::spare_capacity(&mut names))?;
        }
        Ok(names)
    }

    /// The real value to store when the agent sets `value`, if that stands for one. It is stored only whole and under
    /// the same name, where it is masked just as before.
    fn restored_xattr(&self, request: Request, target: &Target, name: &OsStr, value: &[u8]) -> Answer<Option<Secret>> {
        if target.layer != Layer::Project || !name.as_bytes().starts_with(b"user.") {
            return Ok(None);
        }
        let refused = || request.refuse(&target.path, MASKED, Errno::PERM);
        if let Ok(real) = real_xattr(target, name)
            && let Some(masked) = self.masked_xattr(name, &real)
        {
            return if masked == value { Ok(Some(Secret::new(real))) } else { Err(refused()) };
        }
        let readings = self.xattr_readings.0.lock();
        let alike = || readings.iter().filter(|reading| reading.name == name && reading.masked == value);
        // Two passwords of one length can have the same placeholder. A process copies the one that it has read last.
        let own = alike().find(|reading| reading.pid == request.caller.pid);
        match own.or_else(|| alike().next().filter(|first| alike().all(|other| other.real == first.real))) {
            Some(reading) => Ok(Some(reading.real.clone())),
            None if alike().next().is_some() || detect::placeholders(value).next().is_some() => Err(refused()),
            None => Ok(None),
        }
    }

    /// Sets an extended attribute, or with no value, removes it.
    pub fn set_xattr(
        &self,
        caller: &Caller,
        id: NodeId,
        name: &OsStr,
        value: Option<(&[u8], XattrFlags)>,
    ) -> Answer<()> {
        let request = self.request(caller, "setxattr");
        let target = self.changeable(request, id)?;
        let is_acl = name.as_bytes().starts_with(b"system.");
        if is_acl
            && target.stat.is_dir()
            && value.is_some_and(|(acl, _)| locks_owner_out(acl))
            && self.masker.protected.any_below(&target.path)
        {
            return Err(request.refuse(&target.path, "holds protected files", Errno::PERM));
        }
        let real = value.map(|(value, _)| self.restored_xattr(request, &target, name, value)).transpose()?.flatten();
        let path = by_descriptor(&target.fd);
        let change = || match value {
            Some((value, flags)) => fs::setxattr(&path, name, real.as_ref().map_or(value, Secret::expose), flags),
            None => fs::removexattr(&path, name),
        };
        self.restamping(caller, id, &target, change)?;
        if is_acl {
            self.drop_attrs(id); // An ACL sets the mode too.
        }
        Ok(())
    }
}

fn real_xattr(target: &Target, name: &OsStr) -> Io<Vec<u8>> {
    let mut value = Vec::with_capacity(XATTR_MAX);
    fs::getxattr(by_descriptor(&target.fd), name, rustix::buffer::spare_capacity(&mut value))?;
    value.shrink_to_fit();
    Ok(value)
}

/// A POSIX ACL is a 4-byte version, then entries of tag, permissions and id, the owner's first.
fn locks_owner_out(acl: &[u8]) -> bool {
    acl.get(6).is_some_and(|permissions| permissions & 5 != 5)
}
