//! `veilfs verify`. Each test has its own processes, network, home and environment, so nothing real is in reach.

#[path = "../common/mod.rs"]
mod common;

mod agent;
mod mount;
mod sandbox;

use std::fs;

use common::{Ran, Shop};
use serde_json::Value;

struct Report(Value);

impl Report {
    /// Checks what holds for every report: no secret in it, and an exit code that follows from it.
    #[track_caller]
    fn of(ran: Ran) -> Self {
        common::assert_no_secret(ran.to_string());
        let report = Self(serde_json::from_str(&ran.out).unwrap_or_else(|_| panic!("{ran}")));
        assert_eq!(ran.code, i32::from(!report.with("leaked").is_empty()), "{ran}");
        report
    }

    fn rows(&self) -> impl Iterator<Item = &Value> {
        self.0["probes"].as_array().unwrap().iter()
    }

    /// The names of the probes with this status.
    fn with(&self, status: &str) -> Vec<&str> {
        self.rows().filter(|row| row["status"] == status).map(|row| row["probe"].as_str().unwrap()).collect()
    }

    #[track_caller]
    fn assert_leak(&self, probe: &str, leak: &str, fix: &str) {
        let row = self.rows().find(|row| row["probe"] == probe).unwrap();
        assert!(row["leaks"].as_array().unwrap().contains(&leak.into()), "no leak of {leak}: {row}");
        assert!(row["fixes"].to_string().contains(fix), "no fix with {fix}: {row}");
    }
}

#[track_caller]
fn verify(shop: &Shop, arguments: &[&str]) -> Report {
    Report::of(shop.veilfs(&[&["verify", "--json"], arguments].concat()))
}

/// Gives the project a trusted policy.
fn trust(shop: &Shop, policy: &str) {
    shop.write("veilfs.toml", policy);
    shop.veilfs(&["trust"]).ok();
}

fn write_home(shop: &Shop, file: &str, content: impl AsRef<[u8]>) {
    let file = shop.home.join(file);
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, content).unwrap();
}

/// Every name, time and byte of the project, its repository included.
fn snapshot(shop: &Shop) -> String {
    shop.outside("find . -printf '%p %m %n %T@ %C@\\n' | sort; find . -type f -exec cksum {} + | sort").ok()
}
