//! Output, masked as it arrives.

use super::*;
use crate::detect::Stream;
use crate::secret::Secret;

/// What is out after each write and a pause, then after the end; and the number of alerts.
fn run(also: &[&str], writes: &[&str]) -> (Vec<String>, usize) {
    let also: Vec<_> = also.iter().map(|&value| Secret::new(value)).collect();
    let (mut stream, mut out, mut seen) = (Stream::new(&engine(), &also), Vec::new(), Vec::new());
    for write in writes {
        stream.push(write.as_bytes(), &mut out);
        stream.idle(&mut out);
        seen.push(String::from_utf8_lossy(&out).into_owned());
    }
    stream.finish(&mut out);
    seen.push(String::from_utf8(out).unwrap());
    (seen, stream.take_alerts().len())
}

#[test]
fn a_secret_is_masked_wherever_a_pause_splits_it() {
    let known = expand_with(9, "{b62:20}");
    let lines = [
        "got «ghp_{b62:36}» ok\n",
        "«eyJ{b62:20}.eyJ{b62:20}.{b62:20}»\n",
        "password=«swordfish» ok\n",
        "{\"api_key\": \"«{b62:24}»\"}\n",
        "postgres://app:«hunter22»@db/x\n",
        "Authorization: Bearer «{hex:32}»\n",
        "weak «letmein» value\n",
        &format!("known «{known}»\n"),
        &key_block(|line| format!("{line}\n")),
    ];
    for line in lines.map(expand) {
        let text = line.replace(['«', '»'], "");
        let whole = run(&["letmein", &known], &[&text]);
        assert!(
            whole.1 == 1 && line.split(['«', '»']).skip(1).step_by(2).all(|secret| !whole.0[1].contains(secret)),
            "{whole:?}"
        );
        for at in 1..text.len() {
            let (seen, alerts) = run(&["letmein", &known], &[&text[..at], &text[at..]]);
            assert_eq!((&seen[2], alerts), (&whole.0[1], 1), "split after {:?}", &text[..at]);
        }
    }
}

#[test]
fn a_prompt_is_not_held_back() {
    for prompt in ["Password: ", "Password:", "Continue? [y/N]", "> ", "Enter your name", "50%", "building...", "key"] {
        assert_eq!(run(&[], &[prompt]).0[0], prompt);
        assert_eq!(after_pauses("letmein", prompt)[1], prompt);
    }
    assert_eq!(after_pauses("letmein", "Password: ")[0], "Password: ");
}

/// What is out after `text` and a short pause, and after a long one.
fn after_pauses(known: &str, text: &str) -> [String; 2] {
    let (mut stream, mut out) = (Stream::new(&engine(), &[Secret::new(known)]), Vec::new());
    stream.push(text.as_bytes(), &mut out);
    [Stream::idle, Stream::stalled].map(|pause| {
        pause(&mut stream, &mut out);
        String::from_utf8_lossy(&out).into_owned()
    })
}

#[test]
fn what_is_held_back_does_not_tell_a_right_guess_from_a_wrong_one() {
    let pairs = [("letmein", "openup!"), ("tulip garden", "maple forest"), ("q7Zx4Kw9Jv2Hn5Bt", "m3Lc6Rd1Fy0Ws7Xq")];
    for (value, other) in pairs {
        for form in [value.to_owned(), hex::encode(value)] {
            for guess in (1..form.len()).flat_map(|end| ["", "\n"].map(|more| format!("> {}{more}", &form[..end]))) {
                assert_eq!(after_pauses(value, &guess), after_pauses(other, &guess), "{guess}");
            }
        }
    }
}

#[test]
fn a_random_value_that_is_printed_slowly_is_still_masked() {
    let value = "q7Zx4Kw9Jv2Hn5Bt";
    let (mut stream, mut out) = (Stream::new(&engine(), &[Secret::new(value)]), Vec::new());
    for byte in value.bytes() {
        stream.push(&[byte], &mut out);
        stream.stalled(&mut out);
    }
    stream.finish(&mut out);
    assert!(out.len() == value.len() && out[1..5] != value.as_bytes()[1..5], "{out:?}");
}

#[test]
fn wrapped_hex_is_masked_when_a_pause_falls_between_its_lines() {
    let value = expand_with(9, "{b62:40}");
    let hex = hex::encode(&value);
    let (seen, _) = run(&[&value], &[&format!("{}\n", &hex[..60]), &format!("{}\n", &hex[60..])]);
    assert!(!seen[2].contains(&hex[8..24]) && !seen[2].contains(&hex[60..]), "{seen:?}");
}

#[test]
fn even_the_shortest_task_secret_is_masked() {
    let (seen, alerts) = run(&["4821", "two\nlines"], &["pin 4821 two\r\nlines\r\n"]);
    assert!(!["4821", "two", "lines"].iter().any(|value| seen[1].contains(value)) && alerts == 3, "{seen:?}");
}

#[test]
fn an_endless_line_flows_and_stays_masked() {
    let token = expand("ghp_{b62:36}");
    let chunk = format!("{} {token} ", "word ".repeat(1000));
    let text = chunk.repeat(200);
    let (mut stream, mut out) = (Stream::new(&engine(), &[]), Vec::new());
    text.as_bytes().chunks(4099).for_each(|chunk| stream.push(chunk, &mut out));
    assert!(text.len() - out.len() <= 128 << 10);
    stream.finish(&mut out);
    assert!(out == masked(&engine(), "", &text).as_bytes() && stream.take_alerts().len() == 200);
}
