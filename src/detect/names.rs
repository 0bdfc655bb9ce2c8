//! Decides what the name of a variable, key or flag says about its value.
//!
//! The name is split into words, which are read from left to right. `db_password` suggests a secret, but
//! `password_length` does not.

use super::inert::listed;
use super::texture::{pieces, run_back, tail};

/// Every name that `meaning` accepts holds one of these.
pub(super) const STEMS: [&str; 42] = [
    "pass",
    "pwd",
    "psw",
    "pword",
    "secret",
    "scrt",
    "_sec",
    "secrt",
    "psec",
    "isec",
    "tsec",
    "token",
    "_tok",
    "stok",
    "itok",
    "htok",
    "tkn",
    "key",
    "auth",
    "cred",
    "psk",
    "_pat",
    "_pw",
    "pw=",
    "pw:",
    "pw\"",
    "pw'",
    "pw =",
    "pw>",
    "salt",
    "pepper",
    "jwt",
    "bearer",
    "sessid",
    "session",
    "_sk",
    ".sid",
    "cookie",
    "kennwort",
    "contrasen",
    "senha",
    "_seed",
];

/// What a name says about its value, from the strongest hint at a secret to the weakest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Meaning {
    /// With a name such as `db_password` or `client_secret`, even an ordinary word is a secret.
    Password,
    /// With a name such as `api_key` or `access_token`, the value is a credential, but seldom a word.
    Credential,
    /// With a name such as `update_password` or `passwordSecret`, the value is more often an option or the name of a
    /// secret. It is a password only if it looks like one.
    Doubtful,
    /// With a name such as `token`, `auth` or `stripe_key`, the value is a credential only if it looks like one.
    Token,
    /// The name is `key` alone, which more often means an entry in a table.
    Key,
    /// The value is a cookie's, and is a credential if it looks random.
    Cookie,
}

impl Meaning {
    /// The rule that reports name for a value with this meaning.
    pub fn rule(self) -> &'static str {
        match self {
            Self::Password | Self::Doubtful => "password",
            Self::Cookie => "session-cookie",
            _ => "credential",
        }
    }
}

/// Before `key` or `token`, these make it a credential.
const ISSUED: &str = "api access secret private priv auth master encryption signing license licence account app \
    application admin service shared preshared subscription consumer deploy bot refresh bearer session security webhook \
    unseal recovery";
/// Before `key` or `token`, these words say that the value is not a credential.
const HARMLESS: &str = "pub site foreign cache sort partition row object idempotency index lookup hot short translation \
    message gpg pgp host kms next page prev continuation pagination sync csrf xsrf cancel cancellation request change \
    action socket websocket recv receive";
/// Before `key`, these words mostly mean an entry in a table, but sometimes a cloud's access key.
const AMBIGUOUS: &str = "primary map group storage bucket project";
/// Before `secret`, these name a secret that is kept elsewhere, or ask about one.
const NAMING: &str = "existing pull tls has is use no";
/// Before `password` or `secret`, these words make the name an option or an action, as in `update_password`.
const ACTIONS: &str = "update require requires generate allow skip check validate verify save remember ask prompt enable \
    disable hide mask rotate manage force expire send get create delete with without needs";
/// Before `secret`, these words say what a secret that is kept elsewhere holds, as in `passwordSecret`.
const CONTENTS: &str = "password credential credentials creds cert certs certificate ca ssl registry config env from";
/// These may be glued to the front of `pass` or `pw`, as in `smtppass`.
const OWNERS: &str = "db sql mysql pg redis mongo ldap bind smtp mail ftp sftp ssh vpn wifi proxy admin root user my app api \
    client login auth master store key trust require new";
/// These may be glued to the front of `tok` or `sec`, as in `appsec`.
const ISSUED_TO: &str = "api app access auth client refresh";
/// Before `pass`, these words show that it does not mean a password, as in `render_pass`.
const ROUNDS: &str = "render first second multi single low high proxy fastcgi uwsgi by compiler must should all test";
/// After the word that suggests a secret, these words leave its meaning as it is, as in `password_prod`.
const VARIANTS: &str = "prod production dev development staging stage test live local old new value plain plaintext \
    text string raw data base b hex key admin root user db confirmation primary secondary v";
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
    let password = |before| if listed(ACTIONS, before) { Meaning::Doubtful } else { Meaning::Password };
    let owned = |end: &str| stem(end).is_some_and(|owner| word.len() == end.len() || listed(OWNERS, owner));
    let last = word[word.len() - 1].to_ascii_lowercase();
    let spellings: &[&str] = match last {
        b'd' => &["password", "passwd", "pswd", "pword", "passwrd"],
        b'e' => &["passphrase", "passcode", "motdepasse"],
        b't' => &["passwort", "kennwort"],
        b'a' => &["contrasena", "senha"],
        _ => &[],
    };
    if spellings.iter().any(|end| stem(end).is_some()) {
        return (!listed("hashed encrypted forgot reset change show has is use no", before)).then(|| password(before));
    }
    if ["pass", "pw", "pwd", "psw", "passw"].into_iter().any(owned) || listed("masterauth psk", word) {
        return (!listed(ROUNDS, before)).then(|| password(before));
    }
    if let Some(before) = stem("secret").or_else(|| stem("scrt")).or_else(|| stem("secrt")) {
        let meaning = if listed(CONTENTS, before) { Meaning::Doubtful } else { password(before) };
        return (!listed(NAMING, before)).then_some(meaning);
    }
    if let Some(before) = stem("key").or_else(|| stem("token")).or_else(|| stem("tkn")) {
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

/// What a word says that hints at a secret only at the end of a name. `SESSION_JWT` is one, but `JWT_ISSUER` is not.
fn last_word_meaning(word: &[u8], before: &[u8]) -> Option<Meaning> {
    let ends = |end: &str| word.len() > end.len() && tail(word, end.len()).eq_ignore_ascii_case(end.as_bytes());
    let is_issued = |end: &str| ends(end) && listed(ISSUED_TO, &word[..word.len() - end.len()]);
    if listed("jwt bearer cred pepper sessid phpsessid sessionid jsessionid", word)
        || !before.is_empty() && listed("tok sec sk", word) && !listed(HARMLESS, before)
        || is_issued("tok")
        || is_issued("sec")
        || listed("signing wallet master otp totp", before) && listed("seed", word)
    {
        Some(Meaning::Token)
    } else if !before.is_empty() && listed("salt", word)
        || listed("session", word)
        || listed("connect express", before) && listed("sid", word)
    {
        Some(Meaning::Key)
    } else {
        (ends("pwd") || ends("pass") || ends("pw")).then_some(Meaning::Doubtful)
    }
}

fn meaning_of<'a>(name: &[u8], words: impl Iterator<Item = &'a [u8]>) -> Option<Meaning> {
    let mut found = None;
    let (mut earlier, mut before): (&[u8], &[u8]) = (b"", b"");
    let mut is_existing = false;
    for word in words {
        found = match (word_meaning(word, before), found) {
            (Some(meaning), _) => Some(meaning),
            (None, None) => None,
            (None, Some(_)) if listed(ABOUT, word) || listed("key token secret", word) => None,
            (None, Some(meaning)) if listed(VARIANTS, word) => Some(meaning),
            (None, Some(Meaning::Key)) => None,
            (None, Some(_)) => Some(Meaning::Token),
        };
        is_existing |= word.eq_ignore_ascii_case(b"existing");
        (earlier, before) = (before, word);
    }
    let found = found.or_else(|| last_word_meaning(before, earlier)).filter(|_| !is_public(name))?;
    // A name such as `existingSecretKey` says where a secret is kept.
    Some(if is_existing { found.max(Meaning::Doubtful) } else { found })
}

fn words(name: &[u8]) -> impl Iterator<Item = &[u8]> {
    pieces(name).filter(|piece| piece[0].is_ascii_alphabetic()).flat_map(|word| {
        // A variant may be glued on, as in `PASSWORDPROD`.
        let is_glued =
            |variant: &&str| word.len() > 8 && tail(word, variant.len()).eq_ignore_ascii_case(variant.as_bytes());
        let variant = ["prod", "dev", "staging", "live", "base"].into_iter().find(is_glued);
        let (word, variant) = word.split_at(word.len() - variant.map_or(0, str::len));
        std::iter::once(word).chain(Some(variant).filter(|variant| !variant.is_empty()))
    })
}

pub(super) fn meaning(name: &[u8]) -> Option<Meaning> {
    meaning_of(name, words(name))
}

/// What a name says about each of several values. It may be a plural, as `api_keys` is.
pub(super) fn group_meaning(name: &[u8]) -> Option<Meaning> {
    meaning(name).or_else(|| plural_meaning(name))
}

pub(super) fn plural_meaning(name: &[u8]) -> Option<Meaning> {
    fn singular(word: &[u8]) -> &[u8] {
        let is_plural =
            matches!(word, [.., b'd' | b'y' | b'n' | b't' | b'e', b's'] | [.., b'D' | b'Y' | b'N' | b'T', b'S']);
        if is_plural && !listed("credentials creds", word) { &word[..word.len() - 1] } else { word }
    }
    words(name).any(|word| singular(word) != word).then(|| meaning_of(name, words(name).map(singular)))?
}

/// Whether the name is that of a cookie header, or of a list of cookies.
pub(super) fn is_cookie(name: &[u8]) -> bool {
    let name = &name[..name.len() - run_back(name, |byte| byte.is_ascii_digit() || byte == b's' || byte == b'S')];
    tail(name, 6).eq_ignore_ascii_case(b"cookie")
}

/// Returns the meaning of a name of several words with spaces between, such as `API key`. `meaning` is that of its last
/// word, and `before` is the text before that word.
pub(super) fn with_word_before(before: &[u8], meaning: Meaning) -> Option<Meaning> {
    let word = before
        .strip_suffix(b" ")
        .map_or(&b""[..], |text| tail(text, run_back(text, |byte| byte.is_ascii_alphabetic())));
    match meaning {
        _ if listed("gpg pgp", word) => None,
        Meaning::Key if listed("public cache primary foreign host", word) => None,
        Meaning::Key if listed(ISSUED, word) => Some(Meaning::Token),
        _ => Some(meaning),
    }
}

/// Whether the name says that the value is shipped to browsers.
pub(super) fn is_public(name: &[u8]) -> bool {
    let has = |words| pieces(name).any(|word| listed(words, word));
    has("public publishable") && !has("secret password private")
}

/// Whether the name is that of something public which is kept beside a secret, such as a certificate.
pub(super) fn is_public_part(name: &[u8]) -> bool {
    words(name).any(|word| listed("public publishable pub cert certificate crt ca kid issuer audience readme", word))
}

/// Whether the name ends in a word such as `id` or `host`.
pub(super) fn is_descriptive(name: &[u8]) -> bool {
    let last = words(name).last().unwrap_or_default();
    listed(ABOUT, last) || listed("commit revision rev tag region bucket user username email project org tenant", last)
}
