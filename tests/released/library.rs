//! A program written against the library of `ea89378` still compiles and runs.

use std::fmt::Debug;
use std::path::PathBuf;
use std::process::ExitCode;

use veilfs::{Error, Mount, MountOptions, Result};

use crate::common::{assert_no_secret, isolated};

// The compiler checks these signatures and traits.
const _: fn(PathBuf, String, &MountOptions) -> Result<Mount> = Mount::new;
const _: fn(&Mount) -> String = Mount::summary;
const _: fn(&Mount) = Mount::wait;
const _: fn(&Mount) -> std::result::Result<(), Error> = Mount::unmount;
const _: fn(&Error) -> u8 = Error::exit_code;
const _: fn() -> ExitCode = veilfs::cli_main;
const _: Result<(), u8> = Ok(());
const _: () = {
    const fn has_traits<M, O, E>()
    where
        M: Send + Sync + Unpin + 'static,
        O: Clone + Debug + Default + Send + Sync,
        E: std::error::Error + Send + Sync + std::panic::UnwindSafe + 'static,
    {
    }
    has_traits::<Mount, MountOptions, Error>();
};

#[test]
fn a_program_mounts_waits_and_unmounts() {
    isolated(|shop| {
        let mut options = MountOptions::default();
        options.read_only = true;
        options.no_redact = false;
        options.allow_other = false;
        options.policy = Some(shop.real.join("veilfs.toml"));
        options.audit_log = Some(shop.home.join("log.jsonl"));
        assert_eq!(Mount::new(shop.dir.join("missing"), &shop.view, &options).err().unwrap().exit_code(), 2);

        let mount = Mount::new(&shop.real, &shop.view, &options).unwrap();
        assert!(mount.summary().contains("log.jsonl"));
        assert_no_secret(shop.inside("cat .env app.yml; test ! -e conf/prod").ok());
        shop.inside("touch new").fails_with("Read-only");
        std::thread::scope(|scope| {
            scope.spawn(|| mount.wait());
            mount.unmount().unwrap();
        });
        assert!(!shop.view.join("app.yml").exists());
    });
}
