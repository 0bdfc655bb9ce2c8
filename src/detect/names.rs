//! Decides what the name of a variable, key or flag says about its value.
//!
//! The name is split into words, which are read from left to right. `db_password` suggests a secret, but
//! `password_length` does not.

use super::inert::listed;
use super::texture::pieces;

/// Every name that `meaning` accepts holds one of these.
pub(super) const STEMS: [&str; 12] =
    ["pass", "pwd", "secret", "token", "key", "auth", "creden", "creds", "psk", "_pat", "_pw", "rootpw"];

/// What a name says about its value, from the strongest hint at a secret to the weakest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Meaning {
    /// With a name such as `db_password` or `client_secret`, even an ordinary word is a secret.
    Password,
    /// With a name such as `api_key` or `access_token`, the value is a credential, but seldom a word.
    Credential,
    /// With a name such as `token`, `auth` or `stripe_key`, the value is a credential only if it looks like one.
    Token,
    /// The name is `key` alone, which more often means an entry in a table.
    Key,
}

/// Before `key` or `token`, these make it a credential.
const ISSUED: &str = "api access secret private priv auth master encryption signing license licence account app \
    application admin service shared preshared subscription consumer deploy bot refresh bearer session security webhook";
/// Before `key` or `token`, these words say that the value is not a credential.
const HARMLESS: &str = "pub site foreign cache sort partition row object idempotency index lookup hot short translation \
    message gpg pgp host kms next page prev continuation pagination sync csrf xsrf cancel cancellation request change \
    action socket websocket";
/// Before `key`, these words mostly mean an entry in a table, but sometimes a cloud's access key.
const AMBIGUOUS: &str = "primary map group storage bucket project";
/// Before `secret`, these name a secret that is kept elsewhere, or ask about one.
const NAMING: &str = "existing pull tls has is use no";
/// Before `pass`, these words show that it does not mean a password, as in `render_pass`.
const ROUNDS: &str = "render first second multi single low high proxy fastcgi uwsgi by compiler must should all test";
/// After the word that suggests a secret, these words leave its meaning as it is, as in `password_prod`.
const VARIANTS: &str = "prod production dev development staging stage test live local old new value plain plaintext \
    text raw data base b hex key admin root user db confirmation primary secondary v";
/// After the word that suggests a secret, these words say that the value only describes the secret, as in `token_url`.
const ABOUT: &str = "id ids name names file filename path dir url uri endpoint host domain type kind length len size count \
    limit min max hash hashed digest sha md checksum fingerprint thumbprint ref arn field param header prefix suffix label \
    hint message error policy pattern regex re format mode method alg algorithm provider version env var variable \
    command cmd class ttl timeout expiry expires expiration lifetime chars str alphabet code store vault address event \
    identifier guid uuid pair selector usage set map list nonce callback signature timestamp scope";

fn word_meaning(word: &[u8], before: &[u8]) -> Option<Meaning> {
    let stem = |stem: &str| {
        let (glued, end) = word.split_at_checked(word.len().checked_sub(stem.len())?)?;
        end.eq_ignore_ascii_case(stem.as_bytes()).then_some(if glued.is_empty() { before } else { glued })
    };
    if ["password", "passwd", "passphrase", "passcode"].into_iter().any(|end| stem(end).is_some()) {
        return (!listed("hashed encrypted forgot reset change show has is use no", before))
            .then_some(Meaning::Password);
    }
    if listed(
        "pass pw pwd dbpwd userpwd adminpwd rootpwd sqlpwd dbpass requirepass storepass keypass sshpass rootpw masterauth psk",
        word,
    ) {
        return (!listed(ROUNDS, before)).then_some(Meaning::Password);
    }
    if let Some(before) = stem("secret") {
        return (!listed(NAMING, before)).then_some(Meaning::Password);
    }
    if let Some(before) = stem("key").or_else(|| stem("token")) {
        return match before {
            _ if listed(HARMLESS, before) || listed("monkey turkey donkey hockey", word) => None,
            _ if listed("secret", before) => Some(Meaning::Password),
            _ if listed(ISSUED, before) => Some(Meaning::Credential),
            _ if stem("key").is_some() && (before.is_empty() || listed(AMBIGUOUS, before)) => Some(Meaning::Key),
            _ => Some(Meaning::Token),
        };
    }
    listed("auth oauth authorization credential credentials creds pat", word).then_some(Meaning::Token)
}

pub(super) fn meaning(name: &[u8]) -> Option<Meaning> {
    let mut found = None;
    let mut before: &[u8] = b"";
    for word in pieces(name).filter(|piece| piece[0].is_ascii_alphabetic()) {
        found = match (word_meaning(word, before), found) {
            (Some(meaning), _) => Some(meaning),
            (None, None) => None,
            (None, Some(_)) if listed(ABOUT, word) || listed("key token secret", word) => None,
            (None, Some(meaning)) if listed(VARIANTS, word) => Some(meaning),
            (None, Some(Meaning::Key)) => None,
            (None, Some(_)) => Some(Meaning::Token),
        };
        before = word;
    }
    found.filter(|_| !is_public(name))
}

/// Whether the name says that the value is shipped to browsers.
pub(super) fn is_public(name: &[u8]) -> bool {
    let has = |words| pieces(name).any(|word| listed(words, word));
    has("public publishable") && !has("secret password private")
}

/// Whether `text` ends in a word such as `GPG`, after which a key is no secret.
pub(super) fn ends_harmlessly(text: &[u8]) -> bool {
    text.rsplit(|&byte| byte == b' ').next().is_some_and(|word| listed("gpg pgp", word))
}

/// Whether the name ends in a word such as `id` or `host`.
pub(super) fn is_descriptive(name: &[u8]) -> bool {
    let last = pieces(name).filter(|piece| piece[0].is_ascii_alphabetic()).last().unwrap_or_default();
    listed(ABOUT, last) || listed("commit revision rev tag region bucket user username email project org tenant", last)
}
