//! fusermount3, through which a process with no privilege mounts.

use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::common::isolated;

#[test]
fn the_library_does_not_take_the_helper_from_path() {
    isolated(|shop| {
        shop.outside(r"cd ../bin; printf '#!/bin/sh\ntouch %s/ran\n' $PWD > fusermount3; chmod +x fusermount3").ok();
        shop.outside(r"mv ../shop '../a,b\c'").ok();
        let sets = rustix::thread::capabilities(None).unwrap();
        let effective = sets.effective - CapabilitySet::SYS_ADMIN;
        rustix::thread::set_capabilities(None, CapabilitySets { effective, ..sets }).unwrap();
        let mount = veilfs::Mount::new(shop.dir.join(r"a,b\c"), &shop.view, &Default::default()).unwrap();
        assert_eq!(shop.read_view("README.md"), "# Shop\n");
        mount.unmount().unwrap();
        assert!(!shop.dir.join("bin/ran").exists() && !shop.view.join("README.md").exists());
    });
}
