//! Recognises *inert* values, which stand where a secret would but are not secret.
//!
//! They are references such as `${TOKEN}`, stand-ins such as `changeme`, locations such as paths and URLs, and public
//! values such as hashes.

use bstr::ByteSlice;

use super::texture::{head, is_filler, is_random, is_strong, is_wordy, pieces, run};

/// Whether `word`, in any case, is one of `words`, which are in lower case with spaces between.
pub(super) fn listed(words: &str, word: &[u8]) -> bool {
    let (words, Some(first)) = (words.as_bytes(), word.first().map(u8::to_ascii_lowercase)) else { return false };
    let is_at = |at: usize| {
        let after = words.get(at + word.len()).is_none_or(|&byte| byte == b' ');
        after && (at == 0 || words[at - 1] == b' ') && head(&words[at..], word.len()).eq_ignore_ascii_case(word)
    };
    memchr::memchr_iter(first, words).any(is_at) && !word.contains(&b' ')
}

fn starts_with_any(value: &[u8], prefixes: &str) -> bool {
    let prefixes = prefixes.as_bytes();
    let is_at = |at: usize| {
        (at == 0 || prefixes[at - 1] == b' ')
            && value.starts_with(head(&prefixes[at..], run(&prefixes[at..], |byte| byte != b' ')))
    };
    value.first().is_some_and(|&first| first != b' ' && memchr::memchr_iter(first, prefixes).any(is_at))
}

fn words(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    pieces(value).filter(|piece| piece[0].is_ascii_alphabetic())
}

fn is_identifier(text: &[u8]) -> bool {
    !text.is_empty() && text.iter().all(|&byte| byte.is_ascii_alphanumeric() || b"_.-:".contains(&byte))
}

/// Whether `value` is something that a program will replace, or that says where the secret is kept.
pub(super) fn is_reference(value: &[u8]) -> bool {
    const OPENERS: &str = "${ $( {{ {% <% <? #{ %( %{ (( $[ \\$ ENC[ ENC( AQICAH encrypted: op:// vault: ref+ arn: env: \
        env( file: ssm: secret:// secretref: projects/ @Microsoft. var. local. data. module. each. process.env \
        import.meta os.environ os.getenv secrets. self. this. config. settings. ENV[ crate:: [-- $env: $Env:";
    let wrapped = |open: &str, close: &str| {
        let inner = value.strip_prefix(open.as_bytes()).and_then(|rest| rest.strip_suffix(close.as_bytes()));
        inner.is_some_and(|inner| !is_random(inner))
    };
    let holds = |open: &str, close: &str| value.find(open).is_some_and(|at| value[at..].contains_str(close));
    let is_template = || {
        let maybe =
            holds("$(", ")") || holds("$(", " ") || holds("${", ":") || holds("{", "}") || value.contains_str("%s");
        holds("${", "}") || holds("{{", "}}") || holds("#{", "}") || maybe && !is_random(value)
    };
    let variable = value.strip_prefix(b"$").is_some_and(|name| {
        let len = run(name, |byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let shouted = len >= 3 && !name[..len].iter().any(u8::is_ascii_lowercase) && is_wordy(&name[..len]);
        shouted
            || (is_identifier(name) || name[len..].starts_with(b"["))
                && pieces(&name[..len]).filter(|piece| piece[0].is_ascii_digit()).count() <= 1
    });
    // In `"password=" + name + "&"`, what looks like a string is the code between two strings.
    let is_between_strings = || {
        let inner = value.trim_with(|c| " \"'\\".contains(c));
        matches!(inner, [b'+', _, .., b'+'] | [b'.', b'$' | b' ', .., b'.'] | [b',' | b')', .., b',' | b'(' | b'+'])
            && !is_strong(inner)
    };
    // People also write `$` for an `s`, so a variable inside a value must be in capitals or follow a separator.
    let holds_variable = || {
        let is_variable = |at: usize| {
            let name =
                &value[at + 1..at + 1 + run(&value[at + 1..], |byte| byte.is_ascii_alphabetic() || byte == b'_')];
            let is_shouted = name.contains(&b'_') && !name.iter().any(u8::is_ascii_lowercase);
            name.len() >= 6 && is_wordy(name) && (is_shouted || matches!(value[..at], [.., b':' | b'/' | b'=']))
        };
        memchr::memchr_iter(b'$', value).any(is_variable) && !is_random(value)
    };
    variable
        || is_between_strings()
        || holds_variable()
        || starts_with_any(value, OPENERS)
        || [("<", ">"), ("{", "}"), ("[", "]"), ("(", ")"), ("%", "%"), ("@", "@"), ("__", "__"), ("&lt;", "&gt;")]
            .iter()
            .any(|(open, close)| wrapped(open, close))
        || memchr::memchr3(b'{', b'(', b'%', value).is_some() && is_template()
}

/// Whether `value` holds a reference that is too well spelled to be there by chance.
pub(super) fn spells_reference(value: &[u8]) -> bool {
    let is_named = |rest: &[u8]| {
        let rest = rest.trim_start_with(|c| " .".contains(c));
        let name = &rest[..run(rest, |byte| byte.is_ascii_alphabetic() || byte == b'_')];
        name.len() >= 3 && is_wordy(name)
    };
    let holds = |open| value.split_str(open).skip(1).any(is_named);
    value.starts_with(b"ENC[") || value.starts_with(b"ENC(") || ["${", "$(", "{{", "#{", "<%="].into_iter().any(holds)
}

/// Whether `value` is a path, a URL, a version or an address.
pub(super) fn is_location(value: &[u8]) -> bool {
    const FILES: &str = "pem key crt json yml yaml txt p12 pfx jks js ts py sh conf env html png svg gpg asc pub";
    let version = &value[run(value, |byte| b"^~<>=v ".contains(&byte))..];
    let dotted = version.split_str(".").take(3).filter(|part| part.first().is_some_and(u8::is_ascii_digit)).count();
    let is_range = value.first().is_some_and(|byte| b"^~<>=".contains(byte))
        && version.iter().all(|byte| b"0123456789.x*^~<>=|, ".contains(byte))
        || matches!(value, [b'0'..=b'9', .., b'.', b'x' | b'*']) && value.len() <= 8;
    let scheme = run(value, |byte| byte.is_ascii_alphanumeric() || byte == b'+');
    value[scheme..].starts_with(b"://")
        || is_range
        || starts_with_any(
            value,
            "urn: npm: jsr: github: catalog: magnet: dev-master dev-main workspace: link: data: http%3A https%3A",
        )
        || starts_with_any(value, "/ ./ ../ ~/ C:\\ .\\ #/") && (!is_random(value) || value.contains(&b'.'))
        || value.rsplit_once_str(".").is_some_and(|(_, extension)| listed(FILES, extension))
        || dotted >= 2 && run(version, |byte| byte.is_ascii_digit()) <= 3 && !is_random(value)
}

/// Whether `value` is a digest, a password hash or the public half of a key.
pub(super) fn is_public(value: &[u8]) -> bool {
    const PREFIXES: &str = "sha1- sha256- sha384- sha512- sha256: sha512: SHA256: h1: $1$ $2a$ $2b$ $2y$ $5$ $6$ $y$ \
        $argon2 $apr1$ $pbkdf2 $scrypt$ pbkdf2_ pbkdf2: {SSHA} {SHA} {bcrypt} SCRAM-SHA- pk_live_ pk_test_ pk.eyJ \
        sb_publishable_ phc_ ssh-rsa ssh-ed25519 ecdsa-sha2- age1 MIIBIjAN MIGfMA0G MFkwEwYH -----";
    let chain_address = value.len() == 42 && value.starts_with(b"0x");
    let mysql_hash = matches!(value, [b'*', hash @ ..] if hash.len() == 40 && hash.iter().all(u8::is_ascii_hexdigit));
    let user_hash =
        value.split_once_str(":").is_some_and(|(_, hash)| starts_with_any(hash, "$2a$ $2b$ $2y$ $5$ $6$ $apr1$ {SHA}"));
    chain_address || user_hash || mysql_hash || starts_with_any(value, PREFIXES)
}

/// Whether `value` is something that people write in place of a secret, or a keyword such as `required`.
pub(super) fn is_stand_in(value: &[u8]) -> bool {
    const KEYWORDS: &str = "true false null none nil undefined yes no on off empty unset required optional enabled \
        disabled string str text number integer boolean bool object bytes array attribute property method function any read write inherit include omit auto \
        default always never prompt ask basic bearer oauth oauth2 ldap hidden masked filtered password passwd pass pwd \
        passphrase token apikey todo tbd fixme n/a changeme changeit changethis pass: latest next beta alpha canary stable \
        on_create if_missing stdin keyring keychain deprecated generated";
    const TELLS: &str = "your yours example placeholder changeme replace insert here redacted dummy xxx xxxx xxxxx";
    let phrase = words(value).any(|word| word.len() >= 3 && listed(TELLS, word) || word.starts_with(b"your"))
        && !is_random(value);
    let name = value.strip_prefix(b"@").unwrap_or(value);
    let variable_name = name.contains(&b'_')
        && name.iter().all(|&byte| byte.is_ascii_uppercase() || byte == b'_' || byte.is_ascii_digit() && name != value)
        && (is_wordy(name) || name != value);
    listed(KEYWORDS, value)
        || phrase
        || variable_name
        || value.iter().all(|byte| b"*xX.-_#?0 \\".contains(byte))
        || value.contains(&b'[') && ["0-9", "a-z", "A-Z"].iter().any(|class| value.contains_str(class))
        || value
            .chunk_by(|a, b| a == b)
            .any(|same| same.len() >= 4 && same[0] == b'*' || same.len() >= 6 && b"xX".contains(&same[0]))
        || value.ends_with(b"...")
        || !value.is_ascii() && (value.contains_str("…") || value.contains_str("••"))
        || value.contains_str("EXAMPLE")
        || listed("change_ change-", head(value, 7))
        || is_filler(value)
}

/// Whether `value` is made only of the words that manuals and tests use for a password.
pub(super) fn is_toy(value: &[u8]) -> bool {
    const TOYS: &str = "my a an the some new old bad wrong invalid good valid fake mock test testing sample demo foo bar baz \
        qux abc xyz user username name db pass passwd password pw pwd passphrase secret token key api access auth client \
        value short somepassword mynewpassword mypass mypassword mysecret mytoken mykey testpass testpassword tiger";
    let toy = |piece: &[u8]| match piece[0] {
        b'0'..=b'9' => b"1234567890".starts_with(piece),
        b'a'..=b'z' | b'A'..=b'Z' => listed(TOYS, piece),
        byte => b"-_./: <>".contains(&byte),
    };
    pieces(value).all(toy)
}

/// Whether `value` is several words that read as a label or a message, and not as a passphrase.
pub(super) fn is_sentence(value: &[u8]) -> bool {
    const TELLS: &str =
        "password passwords passwd passphrase secret token key the is are to of for not must be enter if or";
    let prose = !value.iter().any(|byte| byte.is_ascii_digit() || b"@#$%^&*+=".contains(byte));
    let capitalised = prose && (value[0].is_ascii_uppercase() || !value.is_ascii());
    value.contains(&b' ') && !is_random(value) && (capitalised || words(value).any(|word| listed(TELLS, word)))
}

/// Whether `value` is an expression or a variable, such as a code sample in a note would have.
pub(super) fn is_code(value: &[u8]) -> bool {
    let borrowed = value.strip_prefix(b"&").is_some_and(is_wordy);
    let name = &value[..run(value, |byte| byte.is_ascii_alphanumeric() || b"_.:".contains(&byte))];
    let called = matches!(value.get(name.len()), Some(b'(' | b'[' | b'<'));
    let compound = name.len() == value.len()
        && !name.iter().any(u8::is_ascii_digit)
        && words(name).count() > 1
        && words(name).any(is_toy);
    (borrowed || called || compound || name.len() == value.len() && name.contains(&b'.')) && !is_random(name)
}

/// Whether nothing in `value` needs hiding, whatever its name.
pub(super) fn is_inert(value: &[u8]) -> bool {
    is_reference(value) || is_stand_in(value) || is_location(value) || is_public(value)
}
