//! The examples in docs/semantics.md, and the demo.

use std::fs;

use crate::common::{Ran, assert_no_secret, isolated};

/// Runs each `console` block on a fresh project. `$` lines run in the view, and `real$` lines in the project.
#[test]
fn the_manuals_examples_print_what_it_says() {
    isolated(|shop| {
        let manual = include_str!("../../docs/semantics.md");
        let blocks: Vec<&str> =
            manual.split("```console\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
        assert!(blocks.len() >= 6);
        shop.shell(&shop.dir, "cp -a shop fresh").ok();
        for block in blocks {
            shop.shell(&shop.dir, "rm -rf shop home/.local; cp -a fresh shop").ok();
            shop.mount();
            let mut transcript = String::new();
            for line in block.lines() {
                let (dir, script) = match line.split_once("$ ") {
                    Some(("", script)) => (&shop.view, script),
                    Some(("real", script)) => (&shop.real, script),
                    _ => continue,
                };
                transcript +=
                    &format!("{line}\n{}", shop.shell(dir, &format!("exec 2>&1; export LC_ALL=C; {script}")).out);
            }
            // An ellipsis in the manual stands for the rest of a random word.
            let pattern = regex::Regex::new(&format!("^{}$", regex::escape(block).replace('…', r"\w*"))).unwrap();
            assert!(pattern.is_match(&transcript), "the manual says\n{block}\nbut this happened\n{transcript}");
            shop.unmount();
        }
    });
}

#[test]
fn the_demo_shows_both_sides_and_the_log() {
    isolated(|shop| {
        fs::write(shop.dir.join("demo.sh"), include_str!("../../examples/demo.sh")).unwrap();
        if crate::common::started_by_root() {
            shop.become_ordinary_user();
        }
        let shown =
            Ran::of(shop.command("bash").arg("../demo.sh").env("VEILFS", "veilfs").env("TMPDIR", &shop.home)).ok();
        assert_no_secret(&shown);
        assert!(["ghp_REDACTED", "emptied", "hidden", "redacted"].iter().all(|word| shown.contains(word)), "{shown}");
    });
}
